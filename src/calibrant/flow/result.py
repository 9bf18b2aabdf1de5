"""`Result`: a quantized model, with what was decided and what was measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from calibrant.core.stats import Statistics
from calibrant.data import ReadingSummary
from calibrant.errors import CalibrantError, warn
from calibrant.evaluate.comparison import Comparison
from calibrant.evaluate.report import compact_view, write_report
from calibrant.evaluate.summary import as_text, summary_rows
from calibrant.evaluate.verdict import Verdict
from calibrant.flow.loading import how_to_load
from calibrant.flow.overwriting import protect_inputs
from calibrant.hub import ModelFolder
from calibrant.support.files import PathLike


class JobOutput(Protocol):
    """What a job made: a file, or a folder."""

    def save(self, path: PathLike) -> None:
        """Write it, whole or not at all."""


@runtime_checkable
class InMemory(Protocol):
    """An `JobOutput` that one object in memory can stand for."""

    def in_memory(self) -> Any:
        """A new copy of the model."""


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A quantized model, with what was decided and what was measured. Printing it gives a short table.

    Attributes:
        plan: Every decision, with its reason: a `Plan`, or for GGUF and compressed-tensors each matrix's type.
        stats: What was observed on the data; None if nothing had to be.
        comparison: The quantized model against the float one.
        budget_met: Whether the samples show the budget to be met; None if none was set.
    """

    plan: Any
    stats: Statistics | None
    comparison: Comparison
    budget_met: bool | None
    output: JobOutput
    inputs: Sequence[Path]  # the files that the job read, which no output may replace
    read: Sequence[ReadingSummary]
    folder: ModelFolder | None = None  # the float model's, if the result is saved as a folder like it
    saved_path: Path | None = None  # where `quantize` has saved it
    loader: str | None = None  # the line that loads it, where that depends on the model

    @property
    def model(self) -> Any:
        """A new copy each time: an `onnx.ModelProto`, or the bytes of a LiteRT model. Beyond 2 GB, use `save`."""
        if not isinstance(self.output, InMemory):
            raise CalibrantError("A language model's checkpoint is not held in memory. Use `save`, and load that.")
        return self.output.in_memory()

    def save(self, path: PathLike) -> Path:
        """Write the model, and return where it is.

        A model that has collapsed never replaces an earlier output. It then goes beside it, as "NAME.collapsed.onnx".

        Args:
            path: The file to write, or the folder if the model came from one. Beyond 2 GB,
                the weights go to a second file beside it.
        """
        protect_inputs([path], self.inputs)
        place = place_for(path, self.comparison)
        protect_inputs([place], self.inputs)
        self.output.save(place)
        return place

    def report(self, path: PathLike, *, samples: bool = True) -> None:
        """Write one self-contained HTML page that explains the result.

        Args:
            path: The file to write.
            samples: Show the worst samples. The page then holds their names, texts and photos.
        """
        protect_inputs([path], self.inputs)
        write_report(path, self.comparison, self.plan, samples, self._loading())

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as --json prints them."""
        return self.comparison.to_dict() | {
            "budget_met": self.budget_met,
            "read": [asdict(summary) for summary in self.read],
            "plan": self.plan.to_dict(),
        }

    def __str__(self) -> str:
        read = [f"Read {summary}." for summary in self.read]
        return as_text(summary_rows(self.comparison, read, self._loading()))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return compact_view(self.comparison, self._loading())

    def _loading(self) -> str:
        path = self.saved_path or Path("PATH")
        folder = None if path.suffix.lower() == ".onnx" else self.folder
        line = how_to_load(path, self.comparison.target, folder, self.loader)
        if line is None:
            return ""
        return f"Load it with {line}" if self.saved_path else f"Save it with result.save(PATH), and load it with {line}"


def place_for(path: PathLike, comparison: Comparison) -> Path:
    """Where an output goes: to `path`, unless its model has collapsed and would replace something there."""
    place = Path(path)
    is_taken = any(place.iterdir()) if place.is_dir() else place.is_file() and place.stat().st_size > 0
    if comparison.verdict != Verdict.COLLAPSED or not is_taken:
        return place
    suffix = "" if place.is_dir() else place.suffix
    beside = place.with_name(f"{place.name.removesuffix(suffix)}.collapsed{suffix}")
    warn(f"The model has collapsed, so {place} is kept as it was, and this run's goes to {beside}.")
    return beside
