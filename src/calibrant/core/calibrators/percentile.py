"""Clip a fixed share of the values (Wu et al. 2020, "Integer Quantization for Deep Learning Inference").

With P(x, p) for the p-th percentile of the values x:

    affine:     low = P(x, 100 - p)    high = P(x, p)
    symmetric:  low = -high            high = P(|x|, p)
"""

from dataclasses import dataclass

import numpy as np

from calibrant.core.calibrators.protocol import real_values
from calibrant.core.numerics import Scheme
from calibrant.core.stats import ActivationStats
from calibrant.core.stats.activation import check_clipping_level


@dataclass(frozen=True)
class Percentile:
    """Clip the most extreme values: on each side, or by magnitude if the scheme is symmetric.

    Args:
        percentile: The share to keep, in percent, above 50. Lower gives finer steps and clips more. The default is
            ONNX Runtime's, and clips one value in 100,000.
    """

    percentile: float = 99.999

    def __post_init__(self) -> None:
        check_clipping_level(self.percentile)

    def compute_range(self, stats: ActivationStats, scheme: Scheme) -> tuple[float, float]:
        """The lowest and highest value to represent.

        Args:
            stats: The tensor's statistics.
            scheme: How it is to be quantized. Only whether it is symmetric matters.
        """
        real = real_values(stats)
        if scheme.symmetric:
            high = magnitude_percentile(real, self.percentile)
            low = -high
        else:
            low = real.percentile(100 - self.percentile)
            high = real.percentile(self.percentile)
        # In a very sparse tensor the clipped share can be all that is not zero.
        if low == high == 0:
            return real.min_val, real.max_val
        return low, high


def magnitude_percentile(stats: ActivationStats, percentile: float) -> float:
    """This percentile of the absolute values."""
    return stats.magnitudes().percentile(percentile)


def percentile_ranges(groups: np.ndarray, percentile: float, scheme: Scheme) -> tuple[np.ndarray, np.ndarray]:
    """What `Percentile` chooses for each row of `groups`, from the values themselves."""
    if scheme.symmetric:
        high = np.percentile(np.abs(groups), percentile, axis=1)
        low = -high
    else:
        low, high = np.percentile(groups, [100 - percentile, percentile], axis=1)
    clips_all = (low == 0) & (high == 0)
    return np.where(clips_all, groups.min(axis=1), low), np.where(clips_all, groups.max(axis=1), high)
