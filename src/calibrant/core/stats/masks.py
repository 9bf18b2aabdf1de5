"""Tells masks from real values.

Attention adds a huge negative number to the scores that it must ignore: -3.4e38, -1e9, -65504 or -1e4. Such a mask
stands for infinity, and a range that held it would round every real value to zero. A mask is

- any value beyond +-1e30, or
- the lowest cluster of values, if it is at or below -1e4, tight, frequent, and far from all the rest.

A mask that is missed ruins a range, and a real value taken for one is clipped. The limits below lie between the two.
"""

import numpy as np

from calibrant.core.stats.histogram import Histogram

_ALWAYS_MASK = 1e30
_MILDEST_MASK = -9.9e3  # -1e4, with room for the scores that are added to it
_CLUSTER_WIDTH = 0.02  # as a share of the mask: the same room on both sides
_SMALLEST_GAP = 64  # the mask over the largest other magnitude; a merely wide distribution has no such gap
_SMALLEST_SHARE = 1e-3  # of all values; anything rarer is an outlier, for the calibrator to judge


def without_masks(histogram: Histogram) -> Histogram:
    """The histogram less its masks; itself if it has none, or nothing else."""
    starts, ends = histogram.edges()
    is_real = (starts > -_ALWAYS_MASK) & (ends < _ALWAYS_MASK)
    deepest = starts[is_real].min(initial=0)
    if deepest <= _MILDEST_MASK:
        cluster = is_real & (ends <= (1 - _CLUSTER_WIDTH) * deepest)
        largest_other = np.abs(starts[is_real & ~cluster]).max(initial=0)
        is_frequent = histogram.counts[cluster].sum() >= max(2, _SMALLEST_SHARE * histogram.total)
        if is_frequent and largest_other * _SMALLEST_GAP < -deepest:
            is_real &= ~cluster
    has_only_masks = not is_real.any() and not histogram.zeros
    if is_real.all() or has_only_masks:
        return histogram
    return Histogram(histogram.bins[is_real], histogram.counts[is_real], histogram.zeros)


def is_surely_unmasked(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """For each pair of extremes, whether the values between them are all finite and cannot be masks."""
    margin = 0.99  # masks are judged by the edges of their bins
    return (low > margin * _MILDEST_MASK) & (high < margin * _ALWAYS_MASK)
