"""`Figures`: all that was measured of a quantized model, as plain values. `Comparison` is its public face."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TypeVar

from calibrant.measure.analysis import Analysis
from calibrant.measure.kernels import NodeKernel, WeightAccount
from calibrant.measure.metrics import OutputComparison
from calibrant.measure.runtime import Runtime
from calibrant.measure.scoring import Scoring
from calibrant.measure.timing import Latency, Work
from calibrant.measure.verdict import Verdict, accuracy_problems, worst_verdict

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
    float_score: float | None = None  # by the user's own metric
    quantized_score: float | None = None


@dataclass(frozen=True, eq=False)
class Details:
    """What lies behind the public figures."""

    scoring: Scoring | None = None
    latencies: Sequence[Latency] = ()
    weights: WeightAccount | None = None
    budget: BudgetOutcome | None = None
    random_node: str | None = None  # one that draws random numbers without a seed
    runtime: Runtime | None = None  # what the quantized model was verified on
    runtime_warnings: Sequence[str] = ()  # what that runtime showed, such as operators that it leaves to the CPU
    remarks: Sequence[str] = ()  # what the job has to add. They quote none of the user's data
    remedy: str = ""  # for a loss of accuracy, where the usual flags do not apply
    analyse: Callable[[], Analysis] | None = None  # runs both models again, so it is left until a report needs it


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


def with_remark(figures: AnyFigures, remark: str) -> AnyFigures:
    return with_details(figures, replace(figures._details, remarks=(*figures._details.remarks, remark)))


def drop_of(figures: Figures) -> float | None:
    """What `max_drop` bounds. None, which meets no budget, if it was not measured."""
    scoring = figures._details.scoring
    return scoring.drop if scoring else None


def verdict_of(figures: Figures) -> Verdict:
    """On the accuracy alone."""
    return worst_verdict(accuracy_problems(figures.outputs, figures._details.scoring))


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
