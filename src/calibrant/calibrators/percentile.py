"""Clip a fixed share of the elements."""

from dataclasses import dataclass, replace

from calibrant.calibrators.extremes import real_values
from calibrant.numerics import Scheme
from calibrant.stats import ActivationStats
from calibrant.stats.activation import check_clipping_level


@dataclass(frozen=True)
class Percentile:
    """Keep `percentile` percent of the elements: on each side, or by magnitude if the scheme is symmetric."""

    percentile: float = 99.999

    def __post_init__(self) -> None:
        check_clipping_level(self.percentile)

    def compute_range(self, stats: ActivationStats, scheme: Scheme) -> tuple[float, float]:
        real = real_values(stats)
        if scheme.symmetric:
            limit = magnitude_percentile(real, self.percentile)
            low, high = -limit, limit
        else:
            low, high = real.percentile(100 - self.percentile), real.percentile(self.percentile)
        # In a very sparse tensor the clipped share can be all that is not zero.
        return (real.min_val, real.max_val) if low == high == 0 else (low, high)


def magnitude_percentile(stats: ActivationStats, percentile: float) -> float:
    least, peak = max(stats.min_val, -stats.max_val, 0.0), max(-stats.min_val, stats.max_val)
    summary = replace(stats._summary, histogram=stats._summary.histogram.magnitudes(), low=least, high=peak)
    return ActivationStats._of(summary, []).percentile(percentile)
