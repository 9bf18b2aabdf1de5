"""A histogram whose bins are the top bits of the float32 pattern.

The bins do not depend on the data, so one pass is enough and merging is addition, as in DDSketch (Masson, Rim and Lee
2019). A bin is at most 2^-9 of its values wide.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from calibrant.core.stats import kernels

_BIN_OF_INFINITY = 0x7F800000 >> kernels.DROPPED_BITS


@dataclass(frozen=True, eq=False)
class Histogram:
    """Counts of finite values.

    Args:
        bins: The bins in use, as ascending int32. Bin `b >= 0` holds positive values, and `~b` their negatives.
        counts: How many values each holds, as int64.
        zeros: How many values are exactly zero. They are in no bin.
    """

    bins: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    counts: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    zeros: int = 0

    @classmethod
    def of_points(cls, values: np.ndarray, counts: np.ndarray) -> Histogram:
        """The histogram in which each of these finite values occurs as often as `counts` says."""
        values = values.astype(np.float32)
        is_binned = (values != 0) & (counts > 0)
        binned = values[is_binned]
        magnitude_bins = np.abs(binned).view(np.int32) >> kernels.DROPPED_BITS
        bins, indices = np.unique(np.where(binned < 0, ~magnitude_bins, magnitude_bins), return_inverse=True)
        totals = np.zeros(len(bins), np.int64)
        np.add.at(totals, indices, counts[is_binned])
        return cls(bins, totals, int(counts[values == 0].sum()))

    def __add__(self, other: Histogram) -> Histogram:
        bins, counts = kernels.add_sparse(self.bins, self.counts, other.bins, other.counts)
        # Copies free the room that the kernel did not need.
        return Histogram(bins.copy(), counts.copy(), self.zeros + other.zeros)

    @property
    def total(self) -> int:
        """The number of values, zeros included."""
        return int(self.counts.sum()) + self.zeros

    def check(self) -> None:
        """Raise ValueError unless this is a histogram that counting could have given."""
        if self.bins.ndim != 1 or self.bins.shape != self.counts.shape or self.zeros < 0 or (self.counts <= 0).any():
            raise ValueError("a histogram's counts are malformed")
        is_ascending = (np.diff(self.bins) > 0).all()
        is_finite = (np.maximum(self.bins, ~self.bins) < _BIN_OF_INFINITY).all()
        if not (is_ascending and is_finite):
            raise ValueError("a histogram's bins are malformed")

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest float32 that falls in each bin, as float64."""
        is_negative = self.bins < 0
        first_pattern = np.where(is_negative, ~self.bins, self.bins).astype(np.uint32) << kernels.DROPPED_BITS
        last_pattern = first_pattern | np.uint32((1 << kernels.DROPPED_BITS) - 1)
        smallest = first_pattern.view(np.float32).astype(np.float64)
        largest = last_pattern.view(np.float32).astype(np.float64)
        return np.where(is_negative, -largest, smallest), np.where(is_negative, -smallest, largest)

    def span(self) -> tuple[float, float]:
        """The lowest and highest value that this histogram can hold. It must not be empty."""
        starts, ends = self.edges()
        limits = [*starts[:1], *ends[-1:]]
        if self.zeros:
            limits.append(0.0)
        return float(min(limits)), float(max(limits))

    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """The centres of the bins, with zero among them if it occurred, and their counts."""
        centres = np.mean(self.edges(), axis=0)
        if not self.zeros:
            return centres, self.counts
        first_positive = np.searchsorted(self.bins, 0)
        return np.insert(centres, first_positive, 0.0), np.insert(self.counts, first_positive, self.zeros)

    def cumulative(self, values: np.ndarray) -> np.ndarray:
        """How many non-zero elements lie below each of `values`, taking each bin to be evenly filled."""
        if not self.bins.size:
            return np.zeros(len(values))
        below_end = np.cumsum(self.counts)
        below_start = below_end - self.counts
        edges = np.column_stack(self.edges()).ravel()
        return np.interp(values, edges, np.column_stack([below_start, below_end]).ravel())

    def magnitudes(self) -> Histogram:
        """The histogram of the absolute values."""
        first_positive = np.searchsorted(self.bins, 0)
        mirrored = Histogram(~self.bins[:first_positive][::-1], self.counts[:first_positive][::-1].copy())
        return mirrored + Histogram(self.bins[first_positive:], self.counts[first_positive:], self.zeros)
