"""Clip where quantization loses the least information."""

from dataclasses import dataclass

import numpy as np

from calibrant.calibrators.extremes import real_values
from calibrant.errors import CalibrantError
from calibrant.numerics import Scheme
from calibrant.stats import ActivationStats


@dataclass(frozen=True)
class Entropy:
    """The threshold with the least KL divergence between the magnitudes and their quantized distribution.

    Exact zeros are left out, since every grid holds them.
    """

    bins: int = 2048

    def __post_init__(self) -> None:
        if type(self.bins) is not int or not 256 <= self.bins <= 16384:
            raise CalibrantError(f"bins must be a whole number from 256 to 16384, not {self.bins!r}.")

    def compute_range(self, stats: ActivationStats, scheme: Scheme) -> tuple[float, float]:
        real = real_values(stats)
        low, high = min(real.min_val, 0.0), max(real.max_val, 0.0)
        peak = max(-low, high)
        codes = scheme.bounds[1] - scheme.bounds[0] + 1
        levels = codes // 2 if scheme.symmetric or not peak else round(codes * peak / (high - low))
        if not peak or levels >= self.bins or scheme.format.is_float:
            return real.min_val, real.max_val
        magnitudes = real._summary.histogram.magnitudes()
        below = magnitudes.cumulative(np.linspace(0, peak, self.bins + 1))
        below[0], below[-1] = 0, magnitudes.counts.sum()
        limit = peak * _best_cut(np.diff(below), levels) / self.bins
        return min(max(real.min_val, -limit), limit), max(min(real.max_val, limit), -limit)


def _best_cut(counts: np.ndarray, levels: int) -> int:
    """How many bins to keep. Prefix sums give every candidate's divergence at once."""
    p = counts / counts.sum()
    with np.errstate(divide="ignore", invalid="ignore"):
        mass, used, entropy = (np.r_[0, np.cumsum(terms)] for terms in (p, p > 0, np.where(p > 0, p * np.log(p), 0)))
        cuts = np.arange(levels, len(p) + 1)
        edges = -(-cuts[:, None] * np.arange(levels + 1) // levels)
        level_mass = np.diff(mass[edges])
        # Each level's mass is spread evenly over its bins that are not empty.
        log_q = np.log(level_mass / np.diff(used[edges]) / mass[cuts, None])
        cross = np.where(level_mass > 0, level_mass * log_q, 0).sum(axis=1)
        clipped = mass[-1] - mass[cuts]
        last = p[cuts - 1] + clipped
        divergence = entropy[cuts - 1] + last * np.log(last) - cross - clipped * log_q[:, -1]
    # Clipping into an empty bin has an infinite divergence. A cut that keeps less than half is no summary of the rest.
    divergence[(p[cuts - 1] == 0) | (mass[cuts] < 0.5) | ~np.isfinite(divergence)] = np.inf
    return int(cuts[::-1][np.argmin(divergence[::-1])])
