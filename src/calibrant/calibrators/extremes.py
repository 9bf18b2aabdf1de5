"""Calibrators that look only at minima and maxima."""

from dataclasses import dataclass

import numpy as np

from calibrant.errors import CalibrantError
from calibrant.numerics import Scheme
from calibrant.stats import ActivationStats
from calibrant.stats.activation import check_clipping_level


def real_values(stats: ActivationStats) -> ActivationStats:
    """The statistics that a range is chosen from."""
    stats._require_values()
    return stats.without_masks()


@dataclass(frozen=True)
class MinMax:
    """The lowest and highest value seen."""

    def compute_range(self, stats: ActivationStats, scheme: Scheme) -> tuple[float, float]:
        real = real_values(stats)
        return real.min_val, real.max_val


@dataclass(frozen=True)
class MovingAverage:
    """An exponential average of the extremes of each `group` of batches; `decay` is the weight of the newest."""

    decay: float = 0.01
    group: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.decay <= 1:
            raise CalibrantError(f"decay is the weight of the new batch, from 0 to 1, not {self.decay!r}.")
        if type(self.group) is not int or self.group < 1:
            raise CalibrantError(f"group is a number of batches, at least 1, not {self.group!r}.")

    def compute_range(self, stats: ActivationStats, scheme: Scheme) -> tuple[float, float]:
        lows, highs = np.array(real_values(stats).batch_extremes).T
        starts = np.arange(0, len(lows), self.group)
        average, *later = np.c_[np.minimum.reduceat(lows, starts), np.maximum.reduceat(highs, starts)]
        for extremes in later:
            average = average + self.decay * (extremes - average)
        return float(average[0]), float(average[1])


@dataclass(frozen=True)
class BatchPercentile:
    """The `upper` percentile of the batches' maxima and the `lower` one of their minima (by default 100 - upper)."""

    upper: float = 99.0
    lower: float | None = None

    def __post_init__(self) -> None:
        if self.lower is None:
            check_clipping_level(self.upper)
        elif not 0 <= self.lower <= self.upper <= 100:
            raise CalibrantError(
                f"Percentiles are in percent, from 0 to 100, the lower first; not {self.lower!r} and {self.upper!r}."
            )

    def compute_range(self, stats: ActivationStats, scheme: Scheme) -> tuple[float, float]:
        lows, highs = np.array(real_values(stats).batch_extremes).T
        lower = 100 - self.upper if self.lower is None else self.lower
        return float(np.percentile(lows, lower)), float(np.percentile(highs, self.upper))
