"""Calibrators that look only at minima and maxima."""

from dataclasses import dataclass

import numpy as np

from calibrant.core.calibrators.protocol import real_values
from calibrant.core.numerics import Scheme
from calibrant.core.stats import ActivationStats
from calibrant.core.stats.activation import check_clipping_level
from calibrant.errors import CalibrantError


@dataclass(frozen=True)
class MinMax:
    """The lowest and highest value seen. Nothing is clipped, so one outlier makes the steps coarse for all."""

    def compute_range(self, stats: ActivationStats, scheme: Scheme) -> tuple[float, float]:
        """The lowest and highest value to represent.

        Args:
            stats: The tensor's statistics.
            scheme: How it is to be quantized, which makes no difference here.
        """
        real = real_values(stats)
        return real.min_val, real.max_val


@dataclass(frozen=True)
class MovingAverage:
    """An exponential average of the batches' extremes, in the order of the data (Jacob et al. 2018).

    The first extreme starts the average, and each later one moves it: `average += decay * (extreme - average)`.

    Args:
        decay: The weight of the newest extreme, from 0 to 1. The default is PyTorch's; with it, the first of a few
            dozen batches still outweighs all the others.
        group: How many batches in a row count as one.
    """

    decay: float = 0.01
    group: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.decay <= 1:
            raise CalibrantError(f"decay is the weight of the new batch, from 0 to 1, not {self.decay!r}.")
        if type(self.group) is not int or self.group < 1:
            raise CalibrantError(f"group is a number of batches, at least 1, not {self.group!r}.")

    def compute_range(self, stats: ActivationStats, scheme: Scheme) -> tuple[float, float]:
        """The lowest and highest value to represent.

        Args:
            stats: The tensor's statistics.
            scheme: How it is to be quantized, which makes no difference here.
        """
        lows, highs = np.array(real_values(stats).batch_extremes).T
        starts = np.arange(0, len(lows), self.group)
        return self._average(np.minimum.reduceat(lows, starts)), self._average(np.maximum.reduceat(highs, starts))

    def _average(self, extremes: np.ndarray) -> float:
        average, *later = extremes.tolist()
        for extreme in later:
            average += self.decay * (extreme - average)
        return average


@dataclass(frozen=True)
class BatchPercentile:
    """Percentiles of the batches' extremes, as Samsung ONE's record-minmax takes them. A few odd batches do not count.

    Args:
        upper: The percentile of the batches' maxima, in percent.
        lower: The percentile of the batches' minima; by default, 100 minus `upper`.
    """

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
        """The lowest and highest value to represent.

        Args:
            stats: The tensor's statistics.
            scheme: How it is to be quantized, which makes no difference here.
        """
        lows, highs = np.array(real_values(stats).batch_extremes).T
        lower = 100 - self.upper if self.lower is None else self.lower
        return float(np.percentile(lows, lower)), float(np.percentile(highs, self.upper))
