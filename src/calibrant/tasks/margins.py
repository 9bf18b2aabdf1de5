"""How often a choice among classes flips, estimated from the margins and not from the few flips that were seen.

Thirty samples show about one flip of a good model, but each of them shows how far an error moves the scores. So the
boundaries between classes are blurred: both models choose by softmax(logits / T), where T is about the size of the
smaller margins. The least chance that they then choose differently is the total variation distance

    sum over the classes of |p - q| / 2

That is a kernel estimate of the density of margins at zero, times the errors there. T shrinks as samples are added,
so the estimate tends to the count.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.tasks.sampling import Estimate, Sampling
from calibrant.tasks.scores import log_probabilities

_CONTENDERS = 12  # the classes that are kept of each choice; the others are too far behind to count
# T is half of the margin whose rank is this many times the root of their number. More is steadier, and more biased.
_RANK = 2.0
# The blurred estimate was up to an eighth too low with many classes, and up to a quarter too high with two.
_BIAS = 1.3


@dataclass(frozen=True, eq=False)
class Contenders:
    """The classes that lead in either model, for each of some choices. All arrays are (choices, contenders)."""

    classes: np.ndarray
    by_float: np.ndarray  # log probabilities
    by_quantized: np.ndarray

    @classmethod
    def of(cls, want: np.ndarray, got: np.ndarray, from_probabilities: bool) -> Contenders:
        """From both models' scores, as (choices, classes)."""
        before = log_probabilities(want, from_probabilities)
        after = log_probabilities(got, from_probabilities)
        count = min(_CONTENDERS, before.shape[1])
        classes = np.argpartition(-np.maximum(before, after), count - 1, axis=1)[:, :count].copy()
        return cls(classes, np.take_along_axis(before, classes, 1), np.take_along_axis(after, classes, 1))

    def row(self, index: int) -> Contenders:
        chosen = slice(index, index + 1)
        return Contenders(self.classes[chosen], self.by_float[chosen], self.by_quantized[chosen])


def expected_flips(samples: Sequence[Contenders], counted: Sequence[int], sampling: Sampling) -> Estimate | None:
    """The choices that are likely to flip, over the number that each sample counts. None if the margins are ties."""
    shifts = _shifts(samples)
    if shifts is None or not any(counted):
        return None
    flips = sampling.loss([np.abs(shift).sum() / 2 for shift in shifts], counted, has_tail=False)
    return flips.interval and flips.widened_to(flips.interval[0] / _BIAS, flips.interval[1] * _BIAS)


def expected_drop(samples: Sequence[Contenders], labels: Sequence[int], sampling: Sampling) -> Estimate | None:
    """The likely fall in accuracy, where each sample is one choice. None if the margins are ties."""
    shifts = _shifts(samples)
    if shifts is None:
        return None
    drops = [shift[each.classes == label].sum() for each, shift, label in zip(samples, shifts, labels, strict=True)]
    drop = sampling.mean(drops)
    return drop.interval and drop.widened_to(*(drop.value + _BIAS * (bound - drop.value) for bound in drop.interval))


def _shifts(samples: Sequence[Contenders]) -> list[np.ndarray] | None:
    """For each sample, the probability that each contender has lost, with the boundaries blurred."""
    leaders = np.sort(np.concatenate([each.by_float for each in samples]), axis=1)
    margins = np.sort(leaders[:, -1] - leaders[:, -2])
    rank = math.ceil(min(_RANK * math.sqrt(len(margins)), len(margins) / 2))
    if not rank or not margins[rank - 1]:
        return None
    temperature = float(margins[rank - 1]) / 2

    def blurred(logs: np.ndarray) -> np.ndarray:
        return np.exp(log_probabilities(logs.astype(np.float64) / temperature, from_probabilities=False))

    with np.errstate(over="ignore"):
        return [blurred(each.by_float) - blurred(each.by_quantized) for each in samples]
