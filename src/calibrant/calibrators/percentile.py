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
            peak, histogram = max(-real.min_val, real.max_val), real._summary.histogram.magnitudes()
            summary = replace(real._summary, histogram=histogram, low=max(real.min_val, -real.max_val, 0.0), high=peak)
            limit = ActivationStats._of(summary, []).percentile(self.percentile)
            low, high = -limit, limit
        else:
            low, high = real.percentile(100 - self.percentile), real.percentile(self.percentile)
        # In a very sparse tensor the clipped share can be all that is not zero.
        return (real.min_val, real.max_val) if low == high == 0 else (low, high)
