"""`Result`: a quantized model, with what was decided and what was measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from calibrant.backends.model import Stored
from calibrant.data import ReadingSummary
from calibrant.errors import printable
from calibrant.files import PathLike
from calibrant.measure.comparison import Comparison
from calibrant.measure.report import compact_view, write_report
from calibrant.pipeline.backend import backend_of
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
        budget_met: Whether the budget was met; None if none was set.
    """

    plan: Plan
    stats: Statistics | None
    comparison: Comparison
    budget_met: bool | None
    _output: Output
    _inputs: Sequence[Path]
    _read: Sequence[ReadingSummary]

    @property
    def model(self) -> Any:
        """A new copy each time: an `onnx.ModelProto`, or the bytes of a LiteRT model. Beyond 2 GB, use `save`."""
        return self._output.model

    def save(self, path: PathLike) -> None:
        """Write the model.

        Args:
            path: The file to write, or the folder if the model came from one. Beyond 2 GB,
                the weights go to a second file beside it.
        """
        protect_inputs([path], self._inputs)
        self._output.save(path)

    def report(self, path: PathLike, *, samples: bool = True) -> None:
        """Write one self-contained HTML page that explains the result.

        Args:
            path: The file to write.
            samples: Show the worst samples. The page then holds their names, texts and photos.
        """
        protect_inputs([path], self._inputs)
        write_report(path, self.comparison, self.plan, samples)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as --json prints them."""
        return self.comparison.to_dict() | {
            "budget_met": self.budget_met,
            "read": [asdict(summary) for summary in self._read],
            "plan": self.plan.to_dict(),
        }

    def __str__(self) -> str:
        read = [f"Read {printable(str(summary))}." for summary in self._read]
        return "\n".join([*read, str(self.comparison)])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return compact_view(self.comparison)


def output_of(result: Result) -> Output:
    return result._output


def with_output(result: Result, output: Output, inputs: Sequence[Path] = ()) -> Result:
    """The same result, saved in another form. `inputs` are more files that it must never replace."""
    return replace(result, _output=output, _inputs=[*result._inputs, *inputs])


def input_files(result: Result) -> Sequence[Path]:
    """The float model's files, which no output may replace."""
    return result._inputs
