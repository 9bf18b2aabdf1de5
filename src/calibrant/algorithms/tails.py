"""What each channel of a tensor looks like, and what clipping it would cost on data not yet seen."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from calibrant.stats import ChannelStats

_TAIL_SHARE = 1 / 64
_LARGEST = 4
_LEAST_DECAY = 0.1
_GUESSED_WEIGHT = 0.3  # of the errors that are only extrapolated
_TYPICAL_SHARE, _HUGE = 0.85, 2.0


@dataclass(frozen=True)
class Tail:
    """One side of every channel, turned to point upwards. Beyond `start` it is taken to fall off exponentially."""

    centre: np.ndarray
    start: np.ndarray
    decay: np.ndarray
    share: float  # of the values, beyond `start`
    largest: np.ndarray  # the few largest of the sample, then the extreme of all the data
    weights: np.ndarray  # the share of the values that each of those stands for

    @classmethod
    def of(cls, ascending: np.ndarray, extreme: np.ndarray, centre: np.ndarray, count: int, seen: int) -> Tail:
        """From the largest of each channel's `count` sampled values."""
        ascending = ascending.astype(np.float64)
        start, share = ascending[:, 0], ascending.shape[1] / count
        extreme = np.maximum(extreme, ascending[:, -1])
        decay = (extreme - start) / max(math.log(seen * share), 1)
        # Large values that cluster, as on a separator token, show that the tail ends there.
        near_the_end = (extreme - ascending[:, -2]) / max(math.log(2 * seen / count), 1)
        decay = np.minimum(decay, np.maximum(2 * near_the_end, decay * _LEAST_DECAY))
        # One extreme says little about a channel, so thin tails borrow from the typical one.
        body = np.abs(start - centre)
        decay = np.maximum(decay, body * min(np.median(decay / (body + 1e-30)), 1))
        largest = np.vstack([ascending[:, -_LARGEST:].T, extreme])
        return cls(centre, start, decay + 1e-30, share, largest, np.r_[[1 / count] * (len(largest) - 1), 1 / seen])

    @property
    def extreme(self) -> np.ndarray:
        return self.largest[-1]

    @property
    def reach(self) -> np.ndarray:
        """How far new data is likely to go."""
        return np.maximum(self.extreme, self.start + self.decay)

    def clipping_error(self, limits: np.ndarray, importance: np.ndarray) -> np.ndarray:
        """The mean squared error in the reader's output, for each candidate of limits shaped (candidates, channels)."""
        short = np.maximum(self.start - limits, 0)
        fading = np.exp(-np.clip((limits - self.start) / self.decay, 0, 50))
        beyond = np.exp(-np.clip((limits - self.extreme) / self.decay, 0, 50))
        # A value that dwarfs the usual output is on a row of its own size, where the same error matters less.
        guessed = _GUESSED_WEIGHT * 2 * self.decay**2 / (1 + importance * self.extreme**2)
        body = self.share * short * (short + 2 * self.decay)
        body += short**3 / (6 * np.maximum(self.start - self.centre, short) + 1e-30)
        known = self.weights @ (np.maximum(self.largest - limits[:, None], 0) ** 2)
        modelled = body + guessed * self.share * fading
        return np.maximum(modelled, known + guessed * self.weights[-1] * beyond) @ importance


@dataclass(frozen=True)
class Profile:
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
    def of(cls, channels: ChannelStats) -> Profile:
        rows = channels.rows(len(channels.low))
        ascending = np.sort(rows.T.copy(), axis=1)
        mean = rows.mean(axis=0, dtype=np.float64)
        lower = Tail.of(
            -ascending[:, : _tail_length(len(rows))][:, ::-1], -channels.low, -mean, len(rows), channels.seen
        )
        upper = Tail.of(ascending[:, -_tail_length(len(rows)) :], channels.high, mean, len(rows), channels.seen)
        nonzero = (np.count_nonzero(ascending, axis=1) + 1) / (len(rows) + 1)
        peaks = np.abs(rows).max(axis=1)
        typical = rows[peaks <= _HUGE * np.quantile(peaks, _TYPICAL_SHARE)]
        return cls(mean, typical.var(axis=0, dtype=np.float64), nonzero, lower, upper, typical)


def _tail_length(count: int) -> int:
    return min(max(round(count * _TAIL_SHARE), _LARGEST), (count + 1) // 2)
