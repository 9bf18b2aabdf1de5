"""`Comparison`: a quantized model against its float one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from calibrant.errors import printable
from calibrant.files import PathLike
from calibrant.measure.kernels import NodeKernel
from calibrant.measure.metrics import BEST_SQNR, OutputComparison

if TYPE_CHECKING:
    from calibrant.measure.analysis import Analysis

COLLAPSED_DB = 10.0
_SLOWER = 0.9
_WORST_PERPLEXITY_RATIO = 1.5


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """`data` is "held-out", "calibration" or "given" (it is not known which); `fusion` is "observed" or "predicted".

    Either can be "not measured".
    """

    model: str
    target: str
    float_bytes: int
    quantized_bytes: int
    data: str = "not measured"
    samples: int = 0
    outputs: Sequence[OutputComparison] = ()
    float_latency_ms: float | None = None
    quantized_latency_ms: float | None = None
    fusion: str = "not measured"
    kernels: Sequence[NodeKernel] = ()
    _analyse: Callable[[], Analysis] | None = field(default=None)
    _random_node: str | None = None  # one that draws random numbers without a seed

    @property
    def sqnr_db(self) -> float | None:
        """That of the worst output."""
        return min((output.sqnr_db for output in self.outputs if output.sqnr_db is not None), default=None)

    @property
    def speedup(self) -> float | None:
        timed = self.float_latency_ms, self.quantized_latency_ms
        return timed[0] / timed[1] if timed[0] and timed[1] else None

    @property
    def warnings(self) -> list[str]:
        found = []
        if self._random_node:
            found.append(
                f"{self._random_node} draws random numbers, so even the float model differs from run to run, and the "
                "figures may show that alone. Export the model with its noise as an input, or feed it a scale of zero."
            )
        for output in self.outputs:
            if problem := collapse(output):
                found.append(
                    f"ACCURACY COLLAPSED: output {output.name!r} {problem}. Do not ship this model. "
                    "--report shows the cause, and --min-sqnr keeps the sensitive layers wider."
                )
            if output.mismatched_batches:
                found.append(
                    f"Output {output.name!r} has another shape than float's in {output.mismatched_batches} batches."
                )
        if self.speedup is not None and self.speedup < _SLOWER:
            found.append(
                f"SLOWER THAN FLOAT: {self.speedup:.2f} times its speed on this machine. Small models, float kernels "
                "and CPUs without VNNI gain little from int8."
            )
        return found

    def to_dict(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        nested = {name: [asdict(entry) for entry in plain[name]] for name in ("outputs", "kernels")}
        return plain | nested | {"sqnr_db": self.sqnr_db, "speedup": self.speedup, "warnings": self.warnings}

    def report(self, path: PathLike) -> None:
        """Write one self-contained HTML page that explains the result."""
        from calibrant.measure.report import write_report

        write_report(path, self)

    def __str__(self) -> str:
        rows = [(printable(label), printable(text)) for label, text in self._rows()]
        width = min(max(len(label) for label, _ in rows), 32)
        return "\n".join(f"{label:<{width}}  {text}" for label, text in rows)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from calibrant.measure.report import compact_view

        return compact_view(self._rows(), self.warnings)

    def _rows(self) -> list[tuple[str, str]]:
        shown = self.outputs
        if shown[6:]:  # a decoder's logits must not get lost among its caches
            shown = sorted(shown, key=lambda o: (not o.float_perplexity, o.sqnr_db or BEST_SQNR))[:6]
        rows = [("accuracy", f"on {self.samples} {self.data} samples" if self.outputs else "not measured")]
        rows += [(f"  {output.name}", describe_output(output)) for output in shown]
        rows += [("", f"and {len(self.outputs) - len(shown)} closer outputs")] * (len(shown) < len(self.outputs))
        share = self.quantized_bytes / self.float_bytes
        rows.append(("size", f"{megabytes(self.float_bytes)} -> {megabytes(self.quantized_bytes)} ({share:.0%})"))
        before, after = self.float_latency_ms or 0, self.quantized_latency_ms or 0
        timing = self.speedup and f"{milliseconds(before)} -> {milliseconds(after)} ({self.speedup:.2f}x)"
        rows.append(("latency", timing or "not measured"))
        integer = sum(kernel.integer for kernel in self.kernels)
        counted = f"{integer} of {len(self.kernels)} weighted nodes on integer kernels ({self.fusion})"
        rows.append(("kernels", counted if self.fusion != "not measured" else self.fusion))
        reasons = Counter(kernel.reason for kernel in self.kernels if not kernel.integer)
        for reason, count in reasons.most_common(6):
            first = next(kernel.name for kernel in self.kernels if kernel.reason == reason)
            rows.append(("  float", f"{first}{f' and {count - 1} more' * (count > 1)}: {reason}"))
        return rows + [("", f"and {len(reasons) - 6} more reasons; --json lists all")] * (len(reasons) > 6)


def collapse(output: OutputComparison) -> str | None:
    """What shows that this output is of no use any more."""
    before, after = output.float_perplexity, output.quantized_perplexity
    if before and after:  # a shift of all logits changes the SQNR but no prediction
        return (
            f"went from a perplexity of {before:.4g} to {after:.4g}"
            if after > _WORST_PERPLEXITY_RATIO * before
            else None
        )
    if output.sqnr_db is None:
        agreement = output.top1_agreement
        return f"agrees with float in only {agreement:.0%}" if agreement is not None and agreement < 0.5 else None
    return f"has an SQNR of only {output.sqnr_db:.1f} dB" if output.sqnr_db < COLLAPSED_DB else None


def describe_output(output: OutputComparison) -> str:
    parts = []
    if output.sqnr_db is not None:
        parts.append(
            "identical" if output.sqnr_db >= BEST_SQNR else f"SQNR {output.sqnr_db:.1f} dB, cosine {output.cosine:.5f}"
        )
    if output.top1_agreement is not None:
        parts.append(f"{'top-1 agreement' if parts else 'equal in'} {output.top1_agreement:.1%}")
    if output.kl_divergence is not None:
        parts.append(f"KL {output.kl_divergence:.2g}")
    if output.float_perplexity:
        parts.append(f"perplexity {output.float_perplexity:.2f} -> {output.quantized_perplexity:.2f}")
    return ", ".join(parts) or "not comparable"


def megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def milliseconds(time: float) -> str:
    return f"{time:.0f} ms" if time >= 100 else f"{time:.3g} ms"
