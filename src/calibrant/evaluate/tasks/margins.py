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

from calibrant.evaluate.intervals import Estimate, Sampling
from calibrant.evaluate.tasks.scores import log_probabilities

_CONTENDERS = 12  # the classes that are kept of each choice; the others are too far behind to count
# T is half of the margin whose rank is this many times the root of their number. More is steadier, and more biased.
_RANK = 2.0
# The blurred estimate was up to an eighth too low with many classes, and up to a quarter too high with two.
_BIAS = 1.3


@dataclass(frozen=True, eq=False)
class Contenders:
    """The classes that lead in either model, for each of some choices. The first three are (choices, contenders)."""

    classes: np.ndarray
    by_float: np.ndarray  # log probabilities
    by_quantized: np.ndarray
    has_flipped: np.ndarray  # for each choice

    @classmethod
    def of(cls, want: np.ndarray, got: np.ndarray, from_probabilities: bool) -> Contenders:
        """From both models' scores, as (choices, classes)."""
        before = log_probabilities(want, from_probabilities)
        after = log_probabilities(got, from_probabilities)
        count = min(_CONTENDERS, before.shape[1])
        classes = np.argpartition(-np.maximum(before, after), count - 1, axis=1)[:, :count].copy()
        return cls(
            classes,
            np.take_along_axis(before, classes, 1),
            np.take_along_axis(after, classes, 1),
            want.argmax(1) != got.argmax(1),
        )

    @property
    def margins(self) -> np.ndarray:
        """The lead of the float model's class over the second."""
        ordered = np.sort(self.by_float, axis=1)
        return ordered[:, -1] - ordered[:, -2]

    def row(self, index: int) -> Contenders:
        chosen = slice(index, index + 1)
        return Contenders(
            self.classes[chosen], self.by_float[chosen], self.by_quantized[chosen], self.has_flipped[chosen]
        )


def expected_flips(samples: Sequence[Contenders], counted: Sequence[int], sampling: Sampling) -> Estimate | None:
    """The choices that are likely to flip, over the number that each sample counts. None if the margins are ties."""
    temperature = _temperature(samples)
    if not temperature or not any(counted):
        return None
    flips = sampling.loss([_flips(each, temperature).sum() for each in samples], counted, worst_unseen=0)
    return flips.interval and flips.widened_to(flips.interval[0] / _BIAS, flips.interval[1] * _BIAS)


def expected_drop(samples: Sequence[Contenders], labels: Sequence[int], sampling: Sampling) -> Estimate | None:
    """The likely fall in accuracy, where each sample is one choice. None if the margins are ties."""
    temperature = _temperature(samples)
    if not temperature:
        return None
    drops = [
        _shifts(each, temperature)[each.classes == label].sum() for each, label in zip(samples, labels, strict=True)
    ]
    drop = sampling.mean(drops)
    return drop.interval and drop.widened_to(*(drop.value + _BIAS * (bound - drop.value) for bound in drop.interval))


def _temperature(samples: Sequence[Contenders]) -> float:
    margins = np.sort(np.concatenate([each.margins for each in samples]))
    rank = math.ceil(min(_RANK * math.sqrt(len(margins)), len(margins) / 2))
    return float(margins[rank - 1]) / 2 if rank else 0.0


def _shifts(choices: Contenders, temperature: float) -> np.ndarray:
    """The probability that each contender has lost, with the boundaries blurred."""

    def blurred(logs: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.exp(log_probabilities(logs.astype(np.float64) / temperature, from_probabilities=False))

    return blurred(choices.by_float) - blurred(choices.by_quantized)


def _flips(choices: Contenders, temperature: float) -> np.ndarray:
    """For each choice, the chance of a flip. A flip from beyond the blur was no close call, and counts whole."""
    is_decided = choices.has_flipped & (choices.margins >= 2 * temperature)
    return np.where(is_decided, 1.0, np.abs(_shifts(choices, temperature)).sum(axis=1) / 2)
