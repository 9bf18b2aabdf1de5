"""A histogram whose bins are the top bits of the float32 pattern, and so do not depend on the data."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from calibrant.stats import kernels

_ALWAYS_MASK = 1e30
_HIGHEST_MASK = -9.9e3  # -1e4 is the mildest mask in common use; scores are added to it
_MASK_GAP = 64
_MASK_SHARE = 1e-3


@dataclass(frozen=True, eq=False)
class Histogram:
    """Counts of the bins in use, in ascending order. Bin `b >= 0` holds positive values, and `~b` their negatives."""

    bins: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    counts: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    zeros: int = 0

    def __add__(self, other: Histogram) -> Histogram:
        return Histogram(
            *kernels.add_sparse(self.bins, self.counts, other.bins, other.counts), self.zeros + other.zeros
        )

    @property
    def total(self) -> int:
        return int(self.counts.sum()) + self.zeros

    def check(self) -> None:
        """Raise ValueError unless this is a histogram that counting could have given."""
        finite = 0x7F800000 >> kernels.DROPPED_BITS
        if self.bins.ndim != 1 or self.bins.shape != self.counts.shape or self.zeros < 0 or (self.counts <= 0).any():
            raise ValueError("a histogram's counts are malformed")
        if (np.diff(self.bins) <= 0).any() or (self.bins >= finite).any() or (~self.bins >= finite).any():
            raise ValueError("a histogram's bins are malformed")

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest float32 that falls in each bin."""
        negative = self.bins < 0
        inner = np.where(negative, ~self.bins, self.bins).astype(np.uint32) << kernels.DROPPED_BITS
        outer = inner | np.uint32((1 << kernels.DROPPED_BITS) - 1)
        near, far = inner.view(np.float32).astype(np.float64), outer.view(np.float32).astype(np.float64)
        return np.where(negative, -far, near), np.where(negative, -near, far)

    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """The centres of the bins, with zero among them if it occurred, and their counts."""
        centres = np.mean(self.edges(), axis=0)
        if not self.zeros:
            return centres, self.counts
        at = np.searchsorted(self.bins, 0)
        return np.insert(centres, at, 0.0), np.insert(self.counts, at, self.zeros)

    def cumulative(self, values: np.ndarray) -> np.ndarray:
        """How many non-zero elements lie below each of `values`, taking each bin to be evenly filled."""
        if not self.bins.size:
            return np.zeros(len(values))
        after = np.cumsum(self.counts)
        return np.interp(values, np.column_stack(self.edges()).ravel(), np.c_[after - self.counts, after].ravel())

    def magnitudes(self) -> Histogram:
        """The histogram of the absolute values."""
        at = np.searchsorted(self.bins, 0)
        mirrored = Histogram(~self.bins[:at][::-1], self.counts[:at][::-1].copy())
        return mirrored + Histogram(self.bins[at:], self.counts[at:], self.zeros)

    def without_masks(self) -> Histogram:
        """This histogram less the values that stand for infinity; itself if there are none.

        Those are values beyond +-1e30, and a tight, frequent cluster at or below -1e4 that lies far from all the rest.
        """
        low, high = self.edges()
        keep = (low > -_ALWAYS_MASK) & (high < _ALWAYS_MASK)
        if keep.any() and (deepest := low[keep][0]) <= _HIGHEST_MASK:
            cluster = keep & (high <= 0.98 * deepest)
            rest = np.abs(low[keep & ~cluster]).max(initial=0)
            frequent = self.counts[cluster].sum() >= max(2, _MASK_SHARE * self.total)
            if frequent and rest * _MASK_GAP < -deepest:
                keep &= ~cluster
        if keep.all() or not (keep.any() or self.zeros):
            return self
        return Histogram(self.bins[keep], self.counts[keep], self.zeros)
