"""One pass over a tensor: everything that `ActivationStats` needs from it."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np

from calibrant.errors import CalibrantError
from calibrant.stats import kernels
from calibrant.stats.histogram import Histogram

_LONGEST_RUN = 1 << 30  # the kernel's counters have 32 bits
_scratch = threading.local()


@dataclass(frozen=True, eq=False)
class Summary:
    """Sums are fractions, so that adding summaries is exact and their order cannot matter."""

    histogram: Histogram = field(default_factory=Histogram)
    low: float = math.inf
    high: float = -math.inf
    total: Fraction = Fraction()
    squares: Fraction = Fraction()
    nans: int = 0
    infinities: int = 0

    def __add__(self, other: Summary) -> Summary:
        return Summary(
            self.histogram + other.histogram,
            min(self.low, other.low),
            max(self.high, other.high),
            self.total + other.total,
            self.squares + other.squares,
            self.nans + other.nans,
            self.infinities + other.infinities,
        )


def as_float32(tensor: Any) -> np.ndarray:
    """A contiguous float32 array of a NumPy array, a PyTorch tensor or nested lists."""
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().float().cpu().numpy()
    array = np.asarray(tensor)
    if array.dtype.kind not in "fiub" and array.dtype != ml_dtypes.bfloat16:
        raise CalibrantError(f"Statistics need real numbers, not {array.dtype}. Pass an array of floats.")
    with np.errstate(over="ignore"):
        return np.require(array, np.float32, ["C", "A"])


def summarize(tensor: Any) -> Summary:
    values = as_float32(tensor).reshape(-1)
    if values.size > _LONGEST_RUN:
        return summarize(values[:_LONGEST_RUN]) + summarize(values[_LONGEST_RUN:])
    if not values.size:
        return Summary()
    # Taken while in use, so that an interrupt cannot leave counts behind for the next tensor.
    counters = vars(_scratch).pop("counters") if hasattr(_scratch, "counters") else np.zeros(kernels.BINS, np.uint32)
    values.flags.writeable = False  # one compiled signature serves read-only and writable arrays
    low, high, total, squares = kernels.count(values, counters)
    histogram = Histogram(*kernels.drain(counters))
    _scratch.counters = counters
    if math.isfinite(low) and math.isfinite(high):
        return Summary(histogram, low + 0.0, high + 0.0, Fraction(total), Fraction(squares))
    finite, nans = values[np.isfinite(values)], int(np.isnan(values).sum())
    return replace(summarize(finite), nans=nans, infinities=values.size - finite.size - nans)
