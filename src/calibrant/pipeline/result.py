"""`Result`: a quantized model, with what was decided and what was measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from calibrant.backends.model import Stored
from calibrant.data import ReadingSummary
from calibrant.errors import warn
from calibrant.files import PathLike
from calibrant.hub import ModelFolder
from calibrant.measure.comparison import Comparison
from calibrant.measure.report import compact_view, write_report
from calibrant.measure.summary import as_text, summary_rows
from calibrant.measure.verdict import Verdict
from calibrant.pipeline.backend import backend_of
from calibrant.pipeline.loading import how_to_load
from calibrant.pipeline.overwriting import protect_inputs
from calibrant.planning.plan import Plan
from calibrant.stats import Statistics


class Output(Protocol):
    """What a job made: a file, or a folder."""

    @property
    def model(self) -> Any:
        """A new copy of the model in memory."""

    @property
    def stored(self) -> Stored:
        """The quantized model itself, and no copy."""

    def save(self, path: PathLike) -> None:
        """Write it, whole or not at all."""


@dataclass(frozen=True)
class OneFile:
    """The `Output` of a model of one graph."""

    stored: Stored

    @property
    def model(self) -> Any:
        return backend_of(self.stored).in_memory(self.stored)

    def save(self, path: PathLike) -> None:
        backend_of(self.stored).save(self.stored, path)


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A quantized model, with what was decided and what was measured. Printing it gives a short table.

    Attributes:
        plan: Every decision, with its reason.
        stats: What was observed on the data; None if nothing had to be.
        comparison: The quantized model against the float one.
        budget_met: Whether the samples show the budget to be met; None if none was set.
    """

    plan: Plan
    stats: Statistics | None
    comparison: Comparison
    budget_met: bool | None
    _output: Output
    _inputs: Sequence[Path]
    _read: Sequence[ReadingSummary]
    _folder: ModelFolder | None = None  # the float model's, if the result is saved as a folder like it
    _saved: Path | None = None  # where `quantize` has saved it

    @property
    def model(self) -> Any:
        """A new copy each time: an `onnx.ModelProto`, or the bytes of a LiteRT model. Beyond 2 GB, use `save`."""
        return self._output.model

    def save(self, path: PathLike) -> Path:
        """Write the model, and return where it is.

        A model that has collapsed never replaces an earlier output. It then goes beside it, as "NAME.collapsed.onnx".

        Args:
            path: The file to write, or the folder if the model came from one. Beyond 2 GB,
                the weights go to a second file beside it.
        """
        protect_inputs([path], self._inputs)
        place = place_for(path, self.comparison)
        protect_inputs([place], self._inputs)
        self._output.save(place)
        return place

    def report(self, path: PathLike, *, samples: bool = True) -> None:
        """Write one self-contained HTML page that explains the result.

        Args:
            path: The file to write.
            samples: Show the worst samples. The page then holds their names, texts and photos.
        """
        protect_inputs([path], self._inputs)
        write_report(path, self.comparison, self.plan, samples, self._loading())

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as --json prints them."""
        return self.comparison.to_dict() | {
            "budget_met": self.budget_met,
            "read": [asdict(summary) for summary in self._read],
            "plan": self.plan.to_dict(),
        }

    def __str__(self) -> str:
        read = [f"Read {summary}." for summary in self._read]
        return as_text(summary_rows(self.comparison, read, self._loading()))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return compact_view(self.comparison, self._loading())

    def _loading(self) -> str:
        path = self._saved or Path("PATH")
        folder = None if path.suffix.lower() == ".onnx" else self._folder
        line = how_to_load(path, self.comparison.target, folder)
        if line is None:
            return ""
        return f"Load it with {line}" if self._saved else f"Save it with result.save(PATH), and load it with {line}"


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


def saved_to(result: Result, path: Path) -> Result:
    """The same result, which knows where it was saved."""
    return replace(result, _saved=path)


def saved_path(result: Result) -> Path | None:
    return result._saved


def output_of(result: Result) -> Output:
    return result._output


def with_output(result: Result, output: Output, folder: ModelFolder) -> Result:
    """The same result, saved as a folder like the float model's, whose files it must never replace."""
    return replace(result, _output=output, _inputs=[*result._inputs, *folder.files], _folder=folder)


def input_files(result: Result) -> Sequence[Path]:
    """The float model's files, which no output may replace."""
    return result._inputs
