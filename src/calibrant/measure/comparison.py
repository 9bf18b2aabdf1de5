"""`Comparison`: a quantized model against its float one."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from calibrant.files import PathLike
from calibrant.measure.figures import Figures, details_of, verdict_of
from calibrant.measure.metrics import worst_sqnr
from calibrant.measure.notices import warnings_of
from calibrant.measure.report import compact_view, write_report
from calibrant.measure.scoring import TaskScore
from calibrant.measure.summary import as_text, details_as_dict, summary_rows


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Figures):
    """A quantized model against its float one. Printing it gives a short table.

    Attributes:
        model: The float model's name.
        target: The runtime that the quantized model is meant for.
        float_bytes: The float model's size, as stored.
        quantized_bytes: The quantized model's.
        data: What the samples were to the model: "held-out"; "calibration" if they set ranges; "tuning" if they
            steered a decision; "given" if that is not known; or "not measured".
        samples: How many the accuracy was measured on.
        outputs: The figures of each output.
        float_latency_ms: The float model's median time for the first batch, which for a decoder is a prompt.
        quantized_latency_ms: The quantized model's.
        fusion: Whether the kernels were "observed" in the runtime, "predicted" from the graph, or "not measured".
        kernels: What runs for each weighted node, and why if that is no integer kernel.
    """

    @property
    def verdict(self) -> str:
        """One of "close", "inconclusive" (too few samples to tell), "not measured", "different" and "collapsed"."""
        return verdict_of(self).value

    @property
    def task(self) -> TaskScore | None:
        """The result in the task's own terms; None if the accuracy was not measured."""
        scoring = details_of(self).scoring
        return scoring.score if scoring else None

    @property
    def sqnr_db(self) -> float | None:
        """That of the worst part of the worst output; None if it could not be measured."""
        sqnr = worst_sqnr(self.outputs)
        return sqnr.value if sqnr else None

    @property
    def speedup(self) -> float | None:
        """The float model's latency over the quantized model's."""
        if self.float_latency_ms and self.quantized_latency_ms:
            return self.float_latency_ms / self.quantized_latency_ms
        return None

    @property
    def warnings(self) -> list[str]:
        """What deserves a look before the model is shipped."""
        return warnings_of(self)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as --json prints them."""
        sqnr = worst_sqnr(self.outputs)
        return {
            "verdict": self.verdict,
            "model": self.model,
            "target": self.target,
            "float_bytes": self.float_bytes,
            "quantized_bytes": self.quantized_bytes,
            "data": str(self.data),
            "samples": self.samples,
            "task": _plain(self.task) if self.task else None,
            "outputs": [_plain(output) for output in self.outputs],
            "float_latency_ms": self.float_latency_ms,
            "quantized_latency_ms": self.quantized_latency_ms,
            "fusion": self.fusion,
            "kernels": [asdict(kernel) for kernel in self.kernels],
            "sqnr_db": self.sqnr_db,
            "sqnr_interval": list(sqnr.interval) if sqnr and sqnr.interval else None,
            "speedup": self.speedup,
            "warnings": self.warnings,
            **details_as_dict(self),
        }

    def report(self, path: PathLike, *, samples: bool = True) -> None:
        """Write one self-contained HTML page that explains the result.

        Args:
            path: The file to write.
            samples: Show the worst samples. The page then holds their names, texts and photos.
        """
        write_report(path, self, None, samples)

    def __str__(self) -> str:
        return as_text(summary_rows(self))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return compact_view(self)


def _plain(figures: Any) -> dict[str, Any]:
    """With lists for the intervals, as JSON gives them back."""
    return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(figures).items()}
