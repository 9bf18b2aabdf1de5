"""`Figures`: all that was measured of a quantized model, as plain values. `Comparison` is its public face."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TypeVar

from calibrant.measure.accuracy import Accuracy
from calibrant.measure.analysis import Analysis
from calibrant.measure.kernels import NodeKernel, WeightAccount
from calibrant.measure.metrics import OutputComparison
from calibrant.measure.runtime import Runtime
from calibrant.measure.scoring import Scoring
from calibrant.measure.timing import Latency, Work
from calibrant.measure.verdict import Finding, Verdict, worst_verdict

NOT_MEASURED = "not measured"


class SampleRole(StrEnum):
    """What the samples that are reported on were to the model."""

    HELD_OUT = "held-out"  # they set no range and steered no decision
    CALIBRATION = "calibration"  # they set ranges
    TUNING = "tuning"  # they steered a decision, such as which layers to widen
    GIVEN = "given"  # it is not known


@dataclass(frozen=True)
class BudgetOutcome:
    goal: str  # such as "30 dB"
    met: bool
    undecided: bool = False  # it is not met, and the samples do not show it to be broken either
    bounds_accuracy: bool = False
    float_score: float | None = None  # by the user's own metric
    quantized_score: float | None = None


@dataclass(frozen=True, eq=False)
class Details:
    """What lies behind the public figures."""

    accuracy: Accuracy | None = None
    findings: Sequence[Finding] = ()  # those that the job adds to the accuracy's own
    latencies: Sequence[Latency] = ()
    weights: WeightAccount | None = None
    budget: BudgetOutcome | None = None
    runtime: Runtime | None = None  # what the quantized model was verified on
    runtime_warnings: Sequence[str] = ()  # what that runtime showed, such as operators that it leaves to the CPU
    facts: Sequence[tuple[str, str]] = ()  # the job's own rows for the table. They quote none of the user's data
    was_given: bool = False  # the quantized model came from the user, to be compared
    remedy: str = ""  # for a loss of accuracy, where the usual flags do not apply
    analyse: Callable[[], Analysis] | None = None  # runs both models again, so it is left until a report needs it

    @property
    def scoring(self) -> Scoring | None:
        return self.accuracy.scoring if self.accuracy else None


@dataclass(frozen=True, eq=False, repr=False)
class Figures:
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
    _details: Details = Details()


AnyFigures = TypeVar("AnyFigures", bound=Figures)


def details_of(figures: Figures) -> Details:
    return figures._details


def with_details(figures: AnyFigures, details: Details) -> AnyFigures:
    return replace(figures, _details=details)


def with_budget(figures: AnyFigures, outcome: BudgetOutcome) -> AnyFigures:
    return with_details(figures, replace(figures._details, budget=outcome))


def with_fact(figures: AnyFigures, label: str, text: str) -> AnyFigures:
    return with_details(figures, replace(figures._details, facts=(*figures._details.facts, (label, text))))


def with_findings(figures: AnyFigures, *findings: Finding) -> AnyFigures:
    return with_details(figures, replace(figures._details, findings=(*figures._details.findings, *findings)))


def with_role(figures: AnyFigures, role: SampleRole, mostly_seen: bool) -> AnyFigures:
    """`mostly_seen` says that most of the samples were also calibrated on, so that they cannot show a model good."""
    figures = replace(figures, data=role.value)
    if not mostly_seen:
        return figures
    cause = "the samples that it was verified on also set its ranges, so they are too few to tell about others"
    remedy = "Give about a hundred different samples, or others with --eval-data."
    return with_findings(figures, Finding(Verdict.INCONCLUSIVE, cause, remedy, is_about_all=True))


def findings_of(figures: Figures) -> list[Finding]:
    """All that keeps the verdict from being "close", the gravest first."""
    details = figures._details
    if details.accuracy is None:
        remedy = "Verify it before you ship it: calibrant compare FLOAT QUANTIZED --data SAMPLES."
        return [Finding(Verdict.UNMEASURED, "it was not run on any samples", remedy)]
    findings = [*details.findings, *details.accuracy.findings]
    return sorted(findings, key=lambda finding: -list(Verdict).index(finding.verdict))


def verdict_of(figures: Figures) -> Verdict:
    return worst_verdict(findings_of(figures))


def analysis_of(figures: Figures) -> Analysis:
    """Where the error comes from, layer by layer. It is empty if the accuracy was not measured."""
    analyse = figures._details.analyse
    return analyse() if analyse else Analysis([], [], 0)


def latencies_of(figures: Figures) -> Sequence[Latency]:
    """The last is the one that counts most in use."""
    if figures._details.latencies or not (figures.float_latency_ms and figures.quantized_latency_ms):
        return figures._details.latencies
    speedup = figures.float_latency_ms / figures.quantized_latency_ms
    return [Latency(Work.BATCH, figures.float_latency_ms, figures.quantized_latency_ms, speedup, speedup)]
