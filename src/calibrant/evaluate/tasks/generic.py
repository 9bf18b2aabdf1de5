"""The measure for a model whose task is not known.

The agreement is that of the worst output: 1 - its relative RMS error, in its worst part (see parts.py), or for integers
and text the share that is equal. So 0.99 is 40 dB. Its records are the errors that are measured for every model.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibrant.data import Feed, Sample
from calibrant.evaluate.intervals import Estimate, Sampling, lowest
from calibrant.evaluate.tasks.labels import LabelMismatch
from calibrant.evaluate.tasks.task import Agreement, Change, Metric, Outputs, Task

_NO_SIGNAL = 1e-60
_MOST_SUSPECTS = 64


@dataclass(frozen=True, eq=False)
class SampleError:
    """One sample's sums, for each part of each float output and for each other output."""

    signal: np.ndarray
    noise: np.ndarray
    entries: np.ndarray
    unequal: np.ndarray
    has_another_shape: np.ndarray  # whether an output has, so that it was not compared


@dataclass(frozen=True, eq=False)
class Generic(Task):
    name = "generic"
    # Each output is judged by its own SQNR or equal share, which says the same and names the output.
    noticeable_below = 0.0
    collapsed_below = 0.0

    def compare(self, want: Outputs, got: Outputs, feed: Feed, samples: Sequence[Sample]) -> list[SampleError]:
        return []

    def agreement(self, records: Sequence[SampleError], sampling: Sampling) -> Agreement:
        signal = np.array([record.signal for record in records])
        noise = np.array([record.noise for record in records])
        entries = np.array([record.entries for record in records])
        unequal = np.array([record.unequal for record in records])
        shares = [sampling.share(total - lost, total) for total, lost in zip(entries.T, unequal.T, strict=True)]
        kept = [share for share in shares if share] + kept_of_signals(noise, signal, sampling)
        is_compared = [not record.has_another_shape for record in records]
        if not all(is_compared):
            kept += filter(None, [sampling.share(is_compared, np.ones(len(records)))])
        return Agreement("1 - relative error", lowest(kept) if kept else None)

    def metric(self, records: Sequence[SampleError], samples: Sequence[Sample], sampling: Sampling) -> Metric:
        raise LabelMismatch("the model's task is not known. Name it with --task")

    def changes(self, records: Sequence[SampleError]) -> list[Change]:
        # Against the mean signal, so that a sample with next to none does not come first for that reason alone.
        signal = np.mean([record.signal for record in records], axis=0)
        changes = []
        for record in records:
            error = _relative_error(replace(record, signal=signal))
            unequal = _unequal_share(record)
            if record.has_another_shape:
                changes.append(Change(1.0, "an output has another shape than float's, and was not compared"))
            elif unequal > error:
                changes.append(Change(unequal, f"{unequal:.1%} of an output differs"))
            elif error < 10:
                changes.append(Change(error, f"an error of {error:.2%} of the usual signal"))
            else:
                changes.append(Change(error, "an error far larger than the usual signal"))
        return changes


def kept_of_signals(noise: np.ndarray, signal: np.ndarray, sampling: Sampling) -> list[Estimate]:
    """1 - the relative RMS error, of those columns that may be the worst. The squares are (samples, columns)."""
    measured = np.flatnonzero(signal.any(axis=0) | noise.any(axis=0))
    signal = np.maximum(signal, _NO_SIGNAL)
    ratios = noise.sum(axis=0)[measured] / signal.sum(axis=0)[measured]
    suspects = measured[np.argsort(-ratios)[:_MOST_SUSPECTS]]
    losses = [sampling.loss(noise[:, column], signal[:, column], rivals=len(measured)) for column in suspects]
    return [loss.mapped(lambda ratio: max(1 - math.sqrt(ratio), 0.0)) for loss in losses]


def _relative_error(error: SampleError) -> float:
    return math.sqrt(np.max(error.noise / np.maximum(error.signal, _NO_SIGNAL), initial=0))


def _unequal_share(error: SampleError) -> float:
    return float(np.max(error.unequal / np.maximum(error.entries, _NO_SIGNAL), initial=0))
