"""Ranges for many small groups of values at once, such as the blocks or channels of a weight.

A model has millions of blocks, and making `ActivationStats` for each would take hours. So the built-in calibrators
work on the values of many groups together. They choose as `compute_range` does, without its histogram's rounding.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from calibrant.core.calibrators.entropy import Entropy
from calibrant.core.calibrators.extremes import BatchPercentile, MinMax, MovingAverage
from calibrant.core.calibrators.mse import MSE, Ranges, least_error_ranges
from calibrant.core.calibrators.percentile import Percentile, percentile_ranges
from calibrant.core.calibrators.protocol import Calibrator, checked_range
from calibrant.core.numerics import Scheme
from calibrant.core.stats import ActivationStats, as_float32
from calibrant.core.stats.masks import is_surely_unmasked
from calibrant.errors import CalibrantError

# Values worked on at once: enough to outweigh the cost of NumPy's calls, and few enough to stay in the CPU's cache.
_CHUNK = 1 << 16
# A longer group has more values than its histogram has bins in use, so the histogram is the shorter way.
_LONGEST_GROUP = 1 << 14
# So few values leave nearly all of Entropy's bins empty or with one value. Its divergence then mostly keeps the
# extremes, and otherwise only tells which values happen to be neighbours; so the extremes are kept.
_TOO_FEW_FOR_ENTROPY = 256


def ranges_of_groups(calibrator: Calibrator, values: np.ndarray, scheme: Scheme, tensor: str = "a weight") -> Ranges:
    """The lowest and highest value to represent for each group, as two float64 vectors.

    Args:
        calibrator: Chooses the ranges. A user's own is asked about each group in turn.
        values: A matrix with one group in each row.
        scheme: How each group is to be quantized. Its granularity plays no part.
        tensor: What to call the values in errors.
    """
    if values.ndim != 2 or not values.shape[1]:
        raise CalibrantError(f"Groups are the rows of a matrix, each with some values, unlike shape {values.shape}.")
    scheme = replace(scheme, granularity="tensor")
    count, length = values.shape
    together = _for_many_groups(calibrator, scheme, length)
    low = np.empty(count)
    high = np.empty(count)
    step = max(_CHUNK // length, 1)
    for start in range(0, count, step):
        groups = as_float32(values[start : start + step])
        is_done = np.zeros(len(groups), bool)
        if together is not None:
            # Masks, NaN and infinities need the statistics, which leave them out.
            is_done = is_surely_unmasked(*_extremes(groups))
            if is_done.any():
                rows = start + np.flatnonzero(is_done)
                low[rows], high[rows] = together(groups[is_done])
        for index in np.flatnonzero(~is_done):
            stats = ActivationStats()
            stats.update(groups[index])
            low[start + index], high[start + index] = checked_range(calibrator, stats, scheme, tensor)
    return low, high


def _for_many_groups(calibrator: Calibrator, scheme: Scheme, length: int) -> Callable[[np.ndarray], Ranges] | None:
    """What stands in for `compute_range` on groups of this length. Types must match exactly: a subclass may differ."""
    if length > _LONGEST_GROUP:
        return None
    # A group is a single batch, so averages and percentiles of the batches' extremes are its own extremes.
    if type(calibrator) in (MinMax, MovingAverage, BatchPercentile):
        return _extremes
    if type(calibrator) is Entropy and length <= _TOO_FEW_FOR_ENTROPY:
        return _extremes
    if type(calibrator) is Percentile:
        return lambda groups: percentile_ranges(groups, calibrator.percentile, scheme)
    if type(calibrator) is MSE:
        return lambda groups: least_error_ranges(groups, scheme)
    return None


def _extremes(groups: np.ndarray) -> Ranges:
    return groups.min(axis=1), groups.max(axis=1)
