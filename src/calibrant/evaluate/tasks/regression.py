"""Regression: a few numbers for each sample.

The agreement is 1 - (RMS error / the standard deviation of the float model's answers), of the worst of the numbers. So
neither their units nor their means matter. The metric is the RMS error against the labels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.data import Feed, Sample
from calibrant.evaluate.intervals import Sampling, Statistic, lowest, ratio
from calibrant.evaluate.tasks.generic import kept_of_signals
from calibrant.evaluate.tasks.labels import is_class, numbers
from calibrant.evaluate.tasks.signature import LINEAR, Signature
from calibrant.evaluate.tasks.task import Agreement, Change, Metric, Outputs, Task

_MOST_NUMBERS = 4096  # for a sample; all are kept until the end
_SHOWN = 4
_NO_ANSWER = 1e30  # the error that stands for NaN or infinity

Pair = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class Regression(Task):
    name = "regression"
    collapsed_below = 0.68  # as 10 dB
    overrules_sqnr = False

    def compare(self, want: Outputs, got: Outputs, feed: Feed, samples: Sequence[Sample]) -> list[Pair]:
        before = want[self.outputs[0]].astype(np.float64)
        after = got[self.outputs[0]].astype(np.float64)
        return [(before[row].ravel(), after[row].ravel()) for row in range(len(samples))]

    def agreement(self, records: Sequence[Pair], sampling: Sampling) -> Agreement:
        answered = np.isfinite([before for before, _ in records])
        kept = kept_of_signals(_relative_squares(records), _relative_spreads(records) * answered, sampling)
        return Agreement("1 - relative error", lowest(kept) if kept else None)

    def metric(self, records: Sequence[Pair], samples: Sequence[Sample], sampling: Sampling) -> Metric:
        labels = np.array([numbers(sample, records[0][0].size) for sample in samples])
        before, after = np.array(records).swapaxes(0, 1)
        guessing = _rms(labels - labels.mean(axis=0))(np.ones(len(labels)))
        return Metric("RMS error", _rms(before - labels), _rms(after - labels), is_error=True, chance=guessing or None)

    def changes(self, records: Sequence[Pair]) -> list[Change]:
        losses = _relative_squares(records).max(axis=1)
        return [
            Change(float(loss), f"{_describe(before)} -> {_describe(after)}")
            for loss, (before, after) in zip(losses, records, strict=True)
        ]


def _relative_squares(records: Sequence[Pair]) -> np.ndarray:
    """Each squared error over its number's variance, or over its square where it does not vary."""
    before, after = np.array(records).swapaxes(0, 1)
    answers = np.ma.masked_invalid(before)
    variances = answers.var(axis=0).filled(0)
    scales = np.where(variances > 0, variances, np.square(answers).mean(axis=0).filled(0))
    with np.errstate(invalid="ignore"):
        errors = np.where(np.isfinite(before), _finite(after - before), 0)
    return errors**2 / np.maximum(scales, 1 / _NO_ANSWER)


def _relative_spreads(records: Sequence[Pair]) -> np.ndarray:
    """Each sample's share in its number's variance, which is 1 on average. The variance is uncertain too."""
    answers = np.ma.masked_invalid([before for before, _ in records])
    return (np.square(answers - answers.mean(axis=0)) / answers.var(axis=0)).filled(1)


def _finite(errors: np.ndarray) -> np.ndarray:
    return np.nan_to_num(errors, nan=_NO_ANSWER, posinf=_NO_ANSWER, neginf=_NO_ANSWER)


def _rms(errors: np.ndarray) -> Statistic:
    mean_square = ratio(np.mean(_finite(errors) ** 2, axis=1))
    return lambda counts: math.sqrt(mean_square(counts))


def _describe(values: np.ndarray) -> str:
    shown = ", ".join(f"{value:.5g}" for value in values[:_SHOWN])
    return f"{shown}, ..." if len(values) > _SHOWN else shown


def find(signature: Signature, named: bool) -> Regression | None:
    for output in signature.per_sample:
        width = output.example[0].size
        if not output.is_float or not 0 < width <= _MOST_NUMBERS:
            continue
        if named:
            return Regression((output.name,))
        if len(signature.outputs) > 1 or len(output.shape) > 2 or output.selected:
            return None
        label = signature.label
        is_labelled = isinstance(label, int | float | np.ndarray) and np.size(label) == width
        is_one_number = width == 1 and output.producer in LINEAR
        if (is_labelled and not is_class(label)) or (is_one_number and not output.holds_scores):
            return Regression((output.name,))
    return None
