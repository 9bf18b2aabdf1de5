"""What each channel of a tensor looks like, and what clipping it would cost on data not yet seen.

A small sample misses the values that decide a range, so each side of each channel is modelled. Beyond a high quantile
`start` it falls off exponentially, which is the usual model for peaks over a threshold:

    P(x > t) = share * exp(-(t - start) / decay)

Clipping at t then has the mean squared error 2 * decay**2 * P(x > t).

The rows of one sample are alike, so that model can be too sure. It is therefore checked by leaving out the batch
that set a channel's extreme: a new batch will pass the extreme as that batch passed the others, and with as many rows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calibrant.core.stats import ChannelStats

# These were chosen on the benchmark's models, by the error on held-out data.
_TAIL_SHARE = 1 / 64  # of the sample, taken for the tail; less is more local, and noisier
_LARGEST = 4  # sampled values that count as they are, beside the model
_LEAST_DECAY = 0.1  # the share of its decay that a tail keeps however abruptly it ends
_GUESSED_WEIGHT = 0.3  # of the errors that are only extrapolated; more widens the ranges

_LARGEST_RATIO = 20.0  # a channel that only one batch excites counts as this
# From this index on, a tail of Pareto's form has no variance, so no range bounds the error of clipping it.
_UNBOUNDED_GROWTH = 0.5

# A row is typical unless its peak is more than this many times that quantile of the rows' peaks.
_HUGE_RATIO = 2.0
_TYPICAL_QUANTILE = 0.85

_DECAYS_TO_A_BOUND = 3  # a tail that must end at a bound has all but ended there
_LARGEST_EXPONENT = 50


class Extremes(NamedTuple):
    """Of each channel, on one side and turned to point upwards."""

    first: np.ndarray
    second: np.ndarray  # without the batch that set the first


@dataclass(frozen=True)
class Surprise:
    """How the batch that set a channel's extreme passed all other batches. It is pooled over the channels."""

    growth: float  # the mean logarithm of the ratio of the two extremes, which is Hill's index of the tail
    share: float  # of all rows, those of that batch which lay beyond the others
    room: np.ndarray  # for each channel, from its extreme to the bound that no value can pass

    @classmethod
    def of(cls, ascending: np.ndarray, extremes: Extremes, centre: np.ndarray, count: int, bound: float) -> Surprise:
        first, second = (np.minimum(each, bound) - centre for each in extremes)
        sizes = np.where(np.isfinite(second) & (first > 0), first, 0)
        room = np.maximum(bound - extremes.first, 0)
        if not sizes.any():
            return cls(0.0, 0.0, room)
        ratios = np.clip(np.divide(sizes, second, out=np.full(len(sizes), np.inf), where=second > 0), 1, _LARGEST_RATIO)
        # The sample is rounded to bfloat16, which must not lift a value past itself.
        beyond = np.sum(ascending > (extremes.second + np.abs(extremes.second) / 128)[:, None], axis=1)
        return cls(
            float(np.average(np.log(ratios), weights=sizes)), float(np.average(beyond, weights=sizes)) / count, room
        )


@dataclass(frozen=True)
class Tail:
    """One side of every channel, turned to point upwards. The arrays have one value for each channel."""

    centre: np.ndarray
    start: np.ndarray
    decay: np.ndarray
    share: float  # of the values, beyond `start`
    largest: np.ndarray  # (few, channels): the largest of the sample, then the extreme of all the data
    weights: np.ndarray  # the share of the values that each of those stands for
    surprise: Surprise

    @classmethod
    def of(
        cls, ascending: np.ndarray, extremes: Extremes, centre: np.ndarray, count: int, seen: int, bound: float
    ) -> Tail:
        """From the largest of each channel's `count` sampled values, and its extreme among all `seen` ones.

        Values beyond `bound` count as that value, and the sample has none.
        """
        ascending = ascending.astype(np.float64)
        start = ascending[:, 0]
        share = ascending.shape[1] / count
        extreme = np.maximum(np.minimum(extremes.first, bound), ascending[:, -1])

        # The decay at which one of all the values is expected at the extreme.
        decay = (extreme - start) / max(math.log(seen * share), 1)
        # Large values that cluster, as on a separator token, show that the tail ends there.
        decay_near_the_end = (extreme - ascending[:, -2]) / max(math.log(2 * seen / count), 1)
        decay = np.minimum(decay, np.maximum(2 * decay_near_the_end, decay * _LEAST_DECAY))
        # One extreme says little about a channel, so thin tails borrow from the typical one.
        body = np.abs(start - centre)
        decay = np.maximum(decay, body * min(np.median(decay / (body + 1e-30)), 1))
        decay = np.minimum(decay, np.maximum(bound - start, 0) / _DECAYS_TO_A_BOUND)

        largest = np.vstack([ascending[:, -_LARGEST:].T, extreme])
        weights = np.full(len(largest), 1 / count)
        weights[-1] = 1 / seen
        return cls(
            centre,
            start,
            decay + 1e-30,
            share,
            largest,
            weights,
            Surprise.of(ascending, extremes, centre, count, bound),
        )

    @property
    def extreme(self) -> np.ndarray:
        return self.largest[-1]

    @property
    def reach(self) -> np.ndarray:
        """How far new data is likely to go."""
        return np.maximum(self.extreme, self.start + self.decay)

    def clipping_error(self, limits: np.ndarray, relative_cost: np.ndarray) -> np.ndarray:
        """The mean squared error of clipping at each of `limits`, which is (candidates, channels).

        It is the larger of what the model says, and of what the largest values that were seen say. `relative_cost` is
        that of a unit of error in each channel, relative to the usual output.
        """
        per_exceeding_value = self._error_per_exceeding_value(self.decay, relative_cost)

        # A limit below `start` cuts the whole tail, and a body that is taken to be evenly filled.
        depth = np.maximum(self.start - limits, 0)
        modelled = self.share * depth * (depth + 2 * self.decay)
        modelled += depth**3 / (6 * np.maximum(self.start - self.centre, depth) + 1e-30)
        modelled += per_exceeding_value * self.share * _falloff(limits - self.start, self.decay)

        observed = self.weights @ (np.maximum(self.largest - limits[:, None], 0) ** 2)
        observed += per_exceeding_value * self.weights[-1] * _falloff(limits - self.extreme, self.decay)
        return np.maximum(modelled, observed + self._error_of_surprises(limits, relative_cost))

    def _error_of_surprises(self, limits: np.ndarray, relative_cost: np.ndarray) -> np.ndarray:
        surprise = self.surprise
        decay = np.minimum(surprise.growth * (self.extreme - self.centre), surprise.room / _DECAYS_TO_A_BOUND)
        decay = np.maximum(decay, 1e-30)
        per_exceeding_value = self._error_per_exceeding_value(decay, relative_cost)
        return per_exceeding_value * max(surprise.share, self.weights[-1]) * _falloff(limits - self.extreme, decay)

    def _error_per_exceeding_value(self, decay: np.ndarray, relative_cost: np.ndarray) -> np.ndarray:
        # A value that dwarfs the usual output is on a row of its own size, where the same error matters less.
        return _GUESSED_WEIGHT * 2 * decay**2 / (1 + relative_cost * self.extreme**2)


def _falloff(distance: np.ndarray, decay: np.ndarray) -> np.ndarray:
    return np.exp(-np.clip(distance / decay, 0, _LARGEST_EXPONENT))


@dataclass(frozen=True)
class Profile:
    """A tensor's channels."""

    mean: np.ndarray
    variance: np.ndarray  # of the typical rows, so that a few huge ones do not hide the error in all the others
    nonzero: np.ndarray  # the share of values; exact zeros are never rounded
    lower: Tail
    upper: Tail
    typical_rows: np.ndarray

    @property
    def power(self) -> np.ndarray:
        """What each channel's error is measured against. The mean counts a little, so a constant channel has some."""
        return self.variance + 1e-4 * self.mean**2

    @property
    def carries_over(self) -> bool:
        """Whether some fixed range will hold new samples. The side that reaches further decides."""
        longer = max(self.lower, self.upper, key=lambda tail: float(tail.extreme.max()))
        return longer.surprise.growth < _UNBOUNDED_GROWTH

    @classmethod
    def of(cls, channels: ChannelStats, lowest: float = -math.inf, highest: float = math.inf) -> Profile:
        """Of the tensor clipped to the values that its consumers can tell apart."""
        rows = np.clip(channels.rows(len(channels.low)), lowest, highest)
        count = len(rows)
        ascending = np.sort(rows.T.copy(), axis=1)
        mean = rows.mean(axis=0, dtype=np.float64)
        tail_length = min(max(round(count * _TAIL_SHARE), _LARGEST), (count + 1) // 2)
        lows, highs = Extremes(-channels.low, -channels.next_low), Extremes(channels.high, channels.next_high)
        lower = Tail.of(-ascending[:, :tail_length][:, ::-1], lows, -mean, count, channels.seen, -lowest)
        upper = Tail.of(ascending[:, -tail_length:], highs, mean, count, channels.seen, highest)
        nonzero = (np.count_nonzero(ascending, axis=1) + 1) / (count + 1)
        peaks = np.abs(rows).max(axis=1)
        typical = rows[peaks <= _HUGE_RATIO * np.quantile(peaks, _TYPICAL_QUANTILE)]
        return cls(mean, typical.var(axis=0, dtype=np.float64), nonzero, lower, upper, typical)
