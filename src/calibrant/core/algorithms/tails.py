"""What each channel of a tensor looks like, and what clipping it would cost on data not yet seen.

A small sample misses the values that decide a range, so each side of each channel is modelled. Beyond a high quantile
`start` it falls off exponentially, which is the usual model for peaks over a threshold:

    P(x > t) = share * exp(-(t - start) / decay)

Clipping at t then has the mean squared error 2 * decay**2 * P(x > t).
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from calibrant.core.stats import ChannelStats

# These were chosen on the benchmark's models, by the error on held-out data.
_TAIL_SHARE = 1 / 64  # of the sample, taken for the tail; less is more local, and noisier
_LARGEST = 4  # sampled values that count as they are, beside the model
_LEAST_DECAY = 0.1  # the share of its decay that a tail keeps however abruptly it ends
_GUESSED_WEIGHT = 0.3  # of the errors that are only extrapolated; more widens the ranges

# A row is typical unless its peak is more than this many times that quantile of the rows' peaks.
_HUGE_RATIO = 2.0
_TYPICAL_QUANTILE = 0.85

_DECAYS_TO_A_BOUND = 3  # a tail that must end at a bound has all but ended there
_LARGEST_EXPONENT = 50


@dataclass(frozen=True)
class Tail:
    """One side of every channel, turned to point upwards. The arrays have one value for each channel."""

    centre: np.ndarray
    start: np.ndarray
    decay: np.ndarray
    share: float  # of the values, beyond `start`
    largest: np.ndarray  # (few, channels): the largest of the sample, then the extreme of all the data
    weights: np.ndarray  # the share of the values that each of those stands for

    @classmethod
    def of(
        cls, ascending: np.ndarray, extreme: np.ndarray, centre: np.ndarray, count: int, seen: int, bound: float
    ) -> Tail:
        """From the largest of each channel's `count` sampled values, and its extreme among all `seen` ones.

        Values beyond `bound` count as that value, and the sample has none.
        """
        ascending = ascending.astype(np.float64)
        start = ascending[:, 0]
        share = ascending.shape[1] / count
        extreme = np.maximum(np.minimum(extreme, bound), ascending[:, -1])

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
        return cls(centre, start, decay + 1e-30, share, largest, weights)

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
        # A value that dwarfs the usual output is on a row of its own size, where the same error matters less.
        per_exceeding_value = _GUESSED_WEIGHT * 2 * self.decay**2 / (1 + relative_cost * self.extreme**2)

        # A limit below `start` cuts the whole tail, and a body that is taken to be evenly filled.
        depth = np.maximum(self.start - limits, 0)
        modelled = self.share * depth * (depth + 2 * self.decay)
        modelled += depth**3 / (6 * np.maximum(self.start - self.centre, depth) + 1e-30)
        modelled += per_exceeding_value * self.share * self._falloff(limits - self.start)

        observed = self.weights @ (np.maximum(self.largest - limits[:, None], 0) ** 2)
        observed += per_exceeding_value * self.weights[-1] * self._falloff(limits - self.extreme)
        return np.maximum(modelled, observed)

    def _falloff(self, distance: np.ndarray) -> np.ndarray:
        return np.exp(-np.clip(distance / self.decay, 0, _LARGEST_EXPONENT))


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

    @classmethod
    def of(cls, channels: ChannelStats, lowest: float = -math.inf, highest: float = math.inf) -> Profile:
        """Of the tensor clipped to the values that its consumers can tell apart."""
        rows = np.clip(channels.rows(len(channels.low)), lowest, highest)
        count = len(rows)
        ascending = np.sort(rows.T.copy(), axis=1)
        mean = rows.mean(axis=0, dtype=np.float64)
        tail_length = min(max(round(count * _TAIL_SHARE), _LARGEST), (count + 1) // 2)
        lower = Tail.of(-ascending[:, :tail_length][:, ::-1], -channels.low, -mean, count, channels.seen, -lowest)
        upper = Tail.of(ascending[:, -tail_length:], channels.high, mean, count, channels.seen, highest)
        nonzero = (np.count_nonzero(ascending, axis=1) + 1) / (count + 1)
        peaks = np.abs(rows).max(axis=1)
        typical = rows[peaks <= _HUGE_RATIO * np.quantile(peaks, _TYPICAL_QUANTILE)]
        return cls(mean, typical.var(axis=0, dtype=np.float64), nonzero, lower, upper, typical)
