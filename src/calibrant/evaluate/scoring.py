"""Turns a task's records into its score, with an interval, and picks the worst samples."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant.data import Sample
from calibrant.evaluate.intervals import Estimate, Interval, Sampling, narrowed, wilson
from calibrant.evaluate.tasks import Task
from calibrant.evaluate.tasks.labels import LabelMismatch
from calibrant.evaluate.tasks.task import Agreement, Change, Metric

_WORST_KEPT = 6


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


@dataclass(frozen=True, eq=False)
class WorstSample:
    sample: Sample
    change: Change


@dataclass(frozen=True, eq=False)
class Scoring:
    """A task's score, with all that the verdict and the report need beside it."""

    task: Task
    score: TaskScore
    distinct: int  # the samples that are no repetitions
    agreement: Agreement
    worst: Sequence[WorstSample]
    labelled: int  # the samples that have a label
    label_problem: str = ""  # why the labels are not used
    labels_required: bool = False  # the user named them
    metric_drop: Estimate | None = None  # with labels: the fall of the metric, or the rise of an error
    is_error: bool = False
    is_at_chance: bool = False  # the float model does no better than guessing, so the labels may be wrong

    @property
    def drop(self) -> Estimate | None:
        """What `max_drop` bounds: the drop of the metric, or without labels 1 - the agreement."""
        if self.metric_drop or self.labels_required:
            return self.metric_drop
        return self.agreement.kept and self.agreement.kept.mapped(lambda kept: 1 - kept)


def score(
    task: Task, records: Sequence[Any], samples: Sequence[Sample], sampling: Sampling, label_problem: str = ""
) -> Scoring:
    """`label_problem` is one that was met while the records were made."""
    agreement = task.agreement(records, sampling)
    result = TaskScore(task.name, agreement.name, len(samples), None, None, None, None)
    if agreement.kept:
        result = replace(result, agreement=agreement.kept.value, interval=agreement.kept.interval)
    labelled = [index for index, sample in enumerate(samples) if sample.label is not None]
    worst = _worst(task.changes(records), samples)
    scoring = Scoring(task, result, sampling.distinct, agreement, worst, len(labelled), label_problem)
    if label_problem or not labelled:
        return scoring
    sampling = sampling.subset(labelled)
    try:
        metric = task.metric([records[index] for index in labelled], [samples[index] for index in labelled], sampling)
        return _with_metric(scoring, metric, sampling)
    except LabelMismatch as error:
        return replace(scoring, label_problem=str(error))


def _with_metric(scoring: Scoring, metric: Metric, sampling: Sampling) -> Scoring:
    once = np.ones(len(sampling))
    before = metric.of_float(once)
    drop = _drop(metric, sampling)
    if drop is None or not math.isfinite(before):
        raise LabelMismatch("they leave nothing to score")
    after = metric.of_quantized(once)
    return replace(
        scoring,
        score=replace(scoring.score, metric=metric.name, float=before, quantized=after, interval=drop.interval),
        metric_drop=drop,
        is_error=metric.is_error,
        is_at_chance=_is_at_chance(metric, before, len(sampling)),
    )


def _drop(metric: Metric, sampling: Sampling) -> Estimate | None:
    """Both models are scored on the same samples, so only their differences widen the interval."""

    def statistic(counts: np.ndarray) -> float:
        before = metric.of_float(counts)
        after = metric.of_quantized(counts)
        return after - before if metric.is_error else before - after

    drop = sampling.estimate(statistic)
    if drop is None or drop.interval is None or (metric.is_error and not metric.trials):
        return drop
    # A share may lose a trial that was not seen, even where all that were seen fare alike.
    trials = sampling.trials(metric.trials or len(sampling))
    finest_loss = wilson(0.0, trials)[1] if metric.trials else 1 / (trials + 1)
    drop = replace(drop.widened_to(drop.value - finest_loss, drop.value + finest_loss), finest_loss=finest_loss)
    expected = metric.expected_drop and metric.expected_drop.widened_to(-1 / (trials + 1), 0.0)
    return narrowed(drop, expected, trials)


def _is_at_chance(metric: Metric, float_score: float, samples: int) -> bool:
    """Whether guessing could well give the score. With few samples it could give any, so then it must be as low."""
    if metric.chance is None:
        return False
    if metric.is_error:
        return float_score > metric.chance * (1 + 2 / math.sqrt(samples))
    margin = 2 * math.sqrt(metric.chance * (1 - metric.chance) / samples)
    return float_score <= metric.chance + min(margin, 0.1)


def _worst(changes: Sequence[Change], samples: Sequence[Sample]) -> list[WorstSample]:
    order = sorted(range(len(changes)), key=lambda index: -changes[index].loss)[:_WORST_KEPT]
    return [WorstSample(samples[index], changes[index]) for index in order if changes[index].loss > 0]
