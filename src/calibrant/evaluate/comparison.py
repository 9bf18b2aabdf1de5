"""`Comparison`: a quantized model against its float one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from calibrant.evaluate.accuracy import Accuracy
from calibrant.evaluate.analysis import Analysis
from calibrant.evaluate.budget import BudgetOutcome
from calibrant.evaluate.kernels import NodeKernel, WeightAccount
from calibrant.evaluate.metrics import OutputComparison, worst_sqnr
from calibrant.evaluate.notices import warnings_of
from calibrant.evaluate.report import compact_view, write_report
from calibrant.evaluate.runtime import Runtime
from calibrant.evaluate.scoring import Scoring, TaskScore
from calibrant.evaluate.summary import as_text, details_as_dict, summary_rows
from calibrant.evaluate.timing import Latency
from calibrant.evaluate.verdict import NOT_MEASURED, Finding, SampleRole, Verdict, worst_verdict
from calibrant.support.files import PathLike


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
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

    model: str
    target: str
    float_bytes: int
    quantized_bytes: int
    data: str = NOT_MEASURED
    samples: int = 0
    outputs: Sequence[OutputComparison] = ()
    float_latency_ms: float | None = None
    quantized_latency_ms: float | None = None
    fusion: str = NOT_MEASURED
    kernels: Sequence[NodeKernel] = ()

    # The evidence behind those figures, for the verdict, the table and the report.
    accuracy: Accuracy | None = None
    job_findings: Sequence[Finding] = ()  # those that the job adds to the accuracy's own
    latencies: Sequence[Latency] = ()  # the last is the one that counts most in use
    weights: WeightAccount | None = None
    budget: BudgetOutcome | None = None
    runtime: Runtime | None = None  # what the quantized model was verified on
    runtime_warnings: Sequence[str] = ()  # what that runtime showed, such as operators that it leaves to the CPU
    facts: Sequence[tuple[str, str]] = ()  # the job's own rows for the table. They quote none of the user's data
    was_given: bool = False  # the quantized model came from the user, to be compared
    remedy: str = ""  # for a loss of accuracy, where the usual flags do not apply
    analyse: Callable[[], Analysis] | None = None  # runs both models again, so it is left until a report needs it

    @property
    def verdict(self) -> str:
        """One of "close", "inconclusive" (too few samples to tell), "not measured", "different" and "collapsed"."""
        return worst_verdict(self.findings).value

    @property
    def findings(self) -> list[Finding]:
        """All that keeps the verdict from being "close", the gravest first."""
        if self.accuracy is None:
            target = "" if self.target == "onnxruntime" else f" --target {self.target}"
            remedy = f"Verify it before you ship it: calibrant compare FLOAT QUANTIZED --data SAMPLES{target}."
            return [Finding(Verdict.UNMEASURED, "it was not run on any samples", remedy)]
        findings = [*self.job_findings, *self.accuracy.findings]
        return sorted(findings, key=lambda finding: -list(Verdict).index(finding.verdict))

    @property
    def scoring(self) -> Scoring | None:
        """All that the task made of the outputs; None if the accuracy was not measured."""
        return self.accuracy.scoring if self.accuracy else None

    @property
    def task(self) -> TaskScore | None:
        """The result in the task's own terms; None if the accuracy was not measured."""
        return self.scoring.score if self.scoring else None

    @property
    def sqnr_db(self) -> float | None:
        """The SQNR of the worst part of the worst output; None if it could not be measured."""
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

    def with_fact(self, label: str, text: str) -> Comparison:
        return replace(self, facts=(*self.facts, (label, text)))

    def with_findings(self, *findings: Finding) -> Comparison:
        return replace(self, job_findings=(*self.job_findings, *findings))

    def with_role(self, role: SampleRole, mostly_seen: bool) -> Comparison:
        """Record what the samples were to the model. If `mostly_seen` in calibration, they prove nothing."""
        comparison = replace(self, data=role.value)
        if not mostly_seen:
            return comparison
        cause = "the samples that it was verified on also set its ranges, so they are too few to tell about others"
        remedy = "Give about a hundred different samples, or with --eval-data some that are not in --data."
        return comparison.with_findings(Finding(Verdict.INCONCLUSIVE, cause, remedy, is_about_all=True))

    def __str__(self) -> str:
        return as_text(summary_rows(self))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return compact_view(self)


def _plain(figures: Any) -> dict[str, Any]:
    """With lists for the intervals, as JSON gives them back."""
    return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(figures).items()}
