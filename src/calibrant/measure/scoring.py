"""Turns a task's records into its score, with an interval, and picks the worst samples."""

from __future__ import annotations

import builtins
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant.data import Sample
from calibrant.tasks import Task
from calibrant.tasks.labels import LabelMismatch
from calibrant.tasks.statistic import Interval, Statistic, bootstrap, spanning, wilson
from calibrant.tasks.task import Agreement, Change, Metric

_WORST_KEPT = 6
_UNSEEN = 3  # what was not seen in n trials may still happen in 3 of n, at 95% (the "rule of three")


@dataclass(frozen=True)
class TaskScore:
    """The result in the task's own terms. A figure that could not be measured is None.

    Attributes:
        name: The task, such as "classification", or "generic" if it is not known.
        metric: What `float` and `quantized` measure, or without labels what `agreement` does.
        samples: How many the figures come from.
        agreement: How much of the float model's answer is kept, from 0 to 1. It needs no labels.
        float: The float model's metric, with labels.
        quantized: The quantized model's.
        interval: The 95% bounds on the drop of the metric, or without labels on the agreement.
    """

    name: str
    metric: str
    samples: int
    agreement: builtins.float | None
    float: builtins.float | None
    quantized: builtins.float | None
    interval: Interval | None


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval | None  # None from a single sample


@dataclass(frozen=True, eq=False)
class WorstSample:
    sample: Sample
    change: Change


@dataclass(frozen=True, eq=False)
class Scoring:
    """A task's score, with all that the verdict and the report need beside it."""

    task: Task
    score: TaskScore
    agreement_name: str
    agreement: Estimate | None
    other_agreements: Mapping[str, Estimate]
    note: str
    metric_drop: Estimate | None  # with labels: the fall of the metric, or the rise of an error
    labelled: int  # the samples that the metric comes from
    is_error: bool
    is_at_chance: bool  # the float model does no better than guessing, so the labels may be wrong
    label_problem: str  # why labels that were given are not used
    worst: Sequence[WorstSample]

    @property
    def drop(self) -> float | None:
        """What `max_drop` bounds: the drop of the metric, or without labels 1 - the agreement."""
        if self.metric_drop:
            return self.metric_drop.value
        return 1 - self.agreement.value if self.agreement else None


def score(task: Task, records: Sequence[Any], samples: Sequence[Sample], label_problem: str = "") -> Scoring:
    """`label_problem` is one that was met while the records were made."""
    count = len(samples)
    agreement = task.agreement(records)
    kept = _share(agreement.statistic, count, agreement.trials)
    labelled = [index for index, sample in enumerate(samples) if sample.label is not None]
    metric = None
    if labelled and not label_problem:
        try:
            metric = _metric(task, [records[index] for index in labelled], [samples[index] for index in labelled])
        except LabelMismatch as error:
            label_problem = str(error)

    result = TaskScore(task.name, agreement.name, count, None, None, None, None)
    if kept:
        result = replace(result, agreement=kept.value, interval=kept.interval)
    drop = None
    is_at_chance = False
    if metric:
        once = np.ones(len(labelled))
        drop = _drop(metric, len(labelled))
        before = metric.of_float(once)
        after = metric.of_quantized(once)
        result = replace(result, metric=metric.name, float=before, quantized=after, interval=drop.interval)
        is_at_chance = metric.chance is not None and _is_at_chance(before, metric.chance, len(labelled))
    return Scoring(
        task=task,
        score=result,
        agreement_name=agreement.name,
        agreement=kept,
        other_agreements=_other_shares(agreement, count),
        note=agreement.note,
        metric_drop=drop,
        labelled=len(labelled),
        is_error=bool(metric and metric.is_error),
        is_at_chance=is_at_chance,
        label_problem=label_problem,
        worst=_worst(task.changes(records), samples),
    )


def _metric(task: Task, records: Sequence[Any], samples: Sequence[Sample]) -> Metric:
    metric = task.metric(records, samples)
    if not math.isfinite(metric.of_float(np.ones(len(samples)))):
        raise LabelMismatch("they leave nothing to score")
    return metric


def _share(statistic: Statistic, samples: int, trials: int | None) -> Estimate | None:
    value = statistic(np.ones(samples))
    if math.isnan(value):
        return None
    interval = bootstrap(statistic, samples) or (0.0, 1.0)
    if trials:  # resampling gives no width where all samples fare alike
        interval = spanning(interval, wilson(value, trials))
    return Estimate(value, spanning(interval, (value, value)))


def _other_shares(agreement: Agreement, samples: int) -> dict[str, Estimate]:
    shares = {name: _share(statistic, samples, None) for name, statistic in agreement.others.items()}
    return {name: share for name, share in shares.items() if share}


def _drop(metric: Metric, samples: int) -> Estimate:
    """Both models are scored on the same resamples, so only their differences widen the interval."""

    def statistic(counts: np.ndarray) -> float:
        before = metric.of_float(counts)
        after = metric.of_quantized(counts)
        return after - before if metric.is_error else before - after

    value = statistic(np.ones(samples))
    interval = bootstrap(statistic, samples)
    if interval is None:
        return Estimate(value, None)
    reach = min(_UNSEEN / metric.trials, 1.0) if metric.trials else 0.0
    return Estimate(value, spanning(interval, (value - reach, value + reach)))


def _is_at_chance(float_score: float, chance: float, samples: int) -> bool:
    """Whether guessing could well give the score. With few samples it could give any, so then it must be as low."""
    margin = 2 * math.sqrt(chance * (1 - chance) / samples)
    return float_score <= chance + min(margin, 0.1)


def _worst(changes: Sequence[Change], samples: Sequence[Sample]) -> list[WorstSample]:
    order = sorted(range(len(changes)), key=lambda index: -changes[index].loss)[:_WORST_KEPT]
    return [WorstSample(samples[index], changes[index]) for index in order if changes[index].loss > 0]
