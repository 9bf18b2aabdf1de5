"""What each channel of a tensor looks like, and what clipping it would cost on data not yet seen."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from calibrant.stats import ChannelStats

_TAIL_SHARE = 1 / 64
_LARGEST = 4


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
    def of(cls, ascending: np.ndarray, extreme: np.ndarray, centre: np.ndarray, seen: int) -> Tail:
        count = ascending.shape[1]
        beyond = min(max(round(count * _TAIL_SHARE), 4), (count + 1) // 2)
        start, share = ascending[:, -beyond], beyond / count
        extreme = np.maximum(extreme, ascending[:, -1])
        decay = (extreme - start) / max(math.log(seen * share), 1)
        # One extreme says little about a channel, so thin tails borrow from the typical one.
        body = np.abs(start - centre)
        decay = np.maximum(decay, body * np.median(decay / (body + 1e-30)))
        largest = np.vstack([ascending[:, -_LARGEST:].T, extreme])
        return cls(centre, start, decay + 1e-30, share, largest, np.r_[[1 / count] * (len(largest) - 1), 1 / seen])

    @property
    def extreme(self) -> np.ndarray:
        return self.largest[-1]

    @property
    def reach(self) -> np.ndarray:
        """How far new data is likely to go."""
        return np.maximum(self.extreme, self.start + self.decay)

    def clipping_error(self, limits: np.ndarray) -> np.ndarray:
        """Each channel's mean squared error, for limits shaped (candidates, channels)."""
        short = np.maximum(self.start - limits, 0)
        fading = np.exp(-np.minimum(np.maximum(limits - self.start, 0) / self.decay, 50))
        tail = self.share * (2 * self.decay**2 * fading + short * (short + 2 * self.decay))
        body = short**3 / (6 * np.maximum(self.start - self.centre, short) + 1e-30)
        known = np.tensordot(self.weights, np.maximum(self.largest[:, None] - limits, 0) ** 2, 1)
        return np.maximum(tail + body, known)


@dataclass(frozen=True)
class Profile:
    mean: np.ndarray
    variance: np.ndarray
    nonzero: np.ndarray  # the share of values; exact zeros are never rounded
    lower: Tail
    upper: Tail

    @classmethod
    def of(cls, channels: ChannelStats) -> Profile:
        rows = channels.rows().reshape(channels.sampled, len(channels.low), -1)
        ascending = np.sort(np.ascontiguousarray(rows[:, :, rows.shape[2] // 2].T), axis=1).astype(np.float64)
        mean = ascending.mean(axis=1)
        lower = Tail.of(-ascending[:, ::-1], -channels.low.astype(np.float64), -mean, channels.seen)
        upper = Tail.of(ascending, channels.high.astype(np.float64), mean, channels.seen)
        nonzero = (np.count_nonzero(ascending, axis=1) + 1) / (channels.sampled + 1)
        return cls(mean, ascending.var(axis=1), nonzero, lower, upper)
