"""Clip where quantization loses the least information (Migacz 2017, "8-bit Inference with TensorRT").

The magnitudes are counted in even bins. For each *cut*, the number of bins to keep:

    P = the kept bins, with all that is clipped added to the last one
    Q = the kept bins merged into the grid's levels, each level then spread evenly over its bins that are not empty

The cut with the least divergence KL(P || Q) = sum of P log(P / Q) wins.
"""

from dataclasses import dataclass

import numpy as np

from calibrant.core.calibrators.protocol import real_values
from calibrant.core.numerics import Scheme
from calibrant.core.stats import ActivationStats
from calibrant.errors import CalibrantError

_LEAST_KEPT = 0.5  # of the values; a cut that keeps less can have a low divergence, but is no summary of the rest


@dataclass(frozen=True)
class Entropy:
    """The threshold with the least KL divergence between the magnitudes and their quantized distribution.

    Exact zeros are left out, since every grid holds them. Nothing is clipped for a float format, for a grid with as
    many levels as there are bins, or in a weight's blocks or channels of 256 values or fewer.

    Args:
        bins: How many bins the magnitudes are counted in, from 256 to 16384. More give finer thresholds, and need
            more values to fill them. The default is TensorRT's.
    """

    bins: int = 2048

    def __post_init__(self) -> None:
        if type(self.bins) is not int or not 256 <= self.bins <= 16384:
            raise CalibrantError(f"bins must be a whole number from 256 to 16384, not {self.bins!r}.")

    def compute_range(self, stats: ActivationStats, scheme: Scheme) -> tuple[float, float]:
        """The lowest and highest value to represent.

        Args:
            stats: The tensor's statistics.
            scheme: How it is to be quantized, which gives the number of levels.
        """
        real = real_values(stats)
        peak = max(-real.min_val, real.max_val)
        if peak == 0 or scheme.format.is_float:
            return real.min_val, real.max_val
        levels = _levels_up_to_peak(real, scheme, peak)
        if levels >= self.bins:
            return real.min_val, real.max_val
        counts = real.magnitudes().rebin(np.linspace(0, peak, self.bins + 1))
        limit = peak * _best_cut(counts, levels) / self.bins
        low, high = np.clip([real.min_val, real.max_val], -limit, limit)
        return float(low), float(high)


def _levels_up_to_peak(stats: ActivationStats, scheme: Scheme, peak: float) -> int:
    """How many of the grid's codes lie between zero and the largest magnitude."""
    lowest, highest = scheme.bounds
    codes = highest - lowest + 1
    if scheme.symmetric:
        return codes // 2
    width = max(stats.max_val, 0.0) - min(stats.min_val, 0.0)
    return round(codes * peak / width)


def _best_cut(counts: np.ndarray, levels: int) -> int:
    """How many bins to keep; among equals, the most."""
    shares = counts / counts.sum()
    cuts = np.arange(levels, len(shares) + 1)
    # Clipping into an empty bin has an infinite divergence.
    cuts = cuts[(shares[cuts - 1] > 0) & (_prefix_sums(shares)[cuts] >= _LEAST_KEPT)]
    if not cuts.size:
        return len(shares)
    with np.errstate(divide="ignore", invalid="ignore"):
        divergences = _divergences(shares, cuts, levels)
    divergences[~np.isfinite(divergences)] = np.inf
    return int(cuts[::-1][np.argmin(divergences[::-1])])


def _divergences(shares: np.ndarray, cuts: np.ndarray, levels: int) -> np.ndarray:
    """KL(P || Q) for every cut, as sum of P log P minus sum of P log Q. Prefix sums give both without a loop."""
    mass_before = _prefix_sums(shares)
    filled_before = _prefix_sums(shares > 0)
    p_log_p_before = _prefix_sums(np.where(shares > 0, shares * np.log(shares), 0))

    kept = mass_before[cuts]
    clipped = mass_before[-1] - kept
    last_bin = shares[cuts - 1] + clipped
    p_log_p = p_log_p_before[cuts - 1] + last_bin * np.log(last_bin)

    # For each cut, the first bin of each level, and the end of the last. The two signs round the division up.
    level_starts = -(-cuts[:, None] * np.arange(levels + 1) // levels)
    level_mass = np.diff(mass_before[level_starts])
    log_q = np.log(level_mass / np.diff(filled_before[level_starts]) / kept[:, None])
    kept_log_q = np.where(level_mass > 0, level_mass * log_q, 0).sum(axis=1)
    return p_log_p - kept_log_q - clipped * log_q[:, -1]


def _prefix_sums(terms: np.ndarray) -> np.ndarray:
    """Entry `i` is the sum of the first `i` terms."""
    return np.concatenate([[0], np.cumsum(terms)])
