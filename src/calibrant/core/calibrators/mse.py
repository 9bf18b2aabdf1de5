"""Clip where the squared error is least (Nagel et al. 2021, "A White Paper on Neural Network Quantization").

    minimize over (low, high):   sum of (x - nearest point to x on the grid that spans [low, high])^2

The error is not convex, so ranges are tried out: the full range times each of a list of factors, and then the best of
those times each of a finer list. An affine range moves its upper end and then its lower one.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from calibrant.core.calibrators.protocol import real_values
from calibrant.core.numerics import Scheme
from calibrant.core.stats import ActivationStats

# Each factor costs a pass over the values. The first list goes down to about 1/200 of the range in steps of 16%, and
# the second covers one such step on either side in steps of 2%.
_COARSE_FACTORS = 2.0 ** -np.arange(0, 8, 0.25)
_FINE_FACTORS = 2.0 ** np.linspace(0.25, -0.25, 17)

Ranges = tuple[np.ndarray, np.ndarray]
"""The lower and the upper ends of some ranges, or of one."""


@dataclass(frozen=True)
class MSE:
    """The range whose grid gives the least mean squared error, rounding and clipping together."""

    def compute_range(self, stats: ActivationStats, scheme: Scheme) -> tuple[float, float]:
        """The lowest and highest value to represent.

        Args:
            stats: The tensor's statistics. The error is measured on their histogram.
            scheme: How it is to be quantized. Fewer bits clip more.
        """
        real = real_values(stats)
        values, counts = map(np.array, zip(*real.histogram, strict=True))

        def error(low: np.ndarray, high: np.ndarray) -> np.ndarray:
            return (scheme.grid(low, high).snap(values) - values) ** 2 @ counts

        low, high = _search(np.array(real.min_val), np.array(real.max_val), scheme.symmetric, error)
        return float(low), float(high)


def least_error_ranges(groups: np.ndarray, scheme: Scheme) -> Ranges:
    """What `MSE` chooses for each row of `groups`, from the values themselves."""
    # NumPy is quicker with many short groups when they lie side by side.
    columns = np.ascontiguousarray(groups.T)
    by_column = replace(scheme, granularity="channel", axis=1)

    def error(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        difference = by_column.grid(low, high).snap(columns) - columns
        return np.einsum("ij,ij->j", difference, difference, dtype=np.float64)

    minima = columns.min(axis=0).astype(np.float64)
    maxima = columns.max(axis=0).astype(np.float64)
    return _search(minima, maxima, scheme.symmetric, error)


def _search(
    minima: np.ndarray, maxima: np.ndarray, symmetric: bool, error: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> Ranges:
    """Search for many ranges at once. `error` gives each one's error, and no range grows beyond its extremes."""
    floor = np.minimum(minima, 0)
    ceiling = np.maximum(maxima, 0)
    low = floor
    high = ceiling
    for factors in (_COARSE_FACTORS, _FINE_FACTORS):
        if symmetric:
            limits = np.multiply.outer(factors, np.maximum(-low, high))
            low, high = _best(zip(np.maximum(floor, -limits), np.minimum(ceiling, limits), strict=True), error)
            continue
        if ceiling.any():
            low, high = _best([(low, np.minimum(ceiling, high * factor)) for factor in factors], error)
        if floor.any():
            low, high = _best([(np.maximum(floor, low * factor), high) for factor in factors], error)
    return low, high


def _best(candidates: Iterable[Ranges], error: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Ranges:
    """For each range, the first candidate with the least error."""
    ends = np.array(list(candidates))  # candidate, lower or upper end, range
    winners = np.argmin([error(low, high) for low, high in ends], axis=0)
    low, high = np.take_along_axis(ends, winners[None, None], axis=0)[0]
    return low, high
