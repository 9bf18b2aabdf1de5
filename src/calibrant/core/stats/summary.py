"""`Summary`: all that is kept of some values, from one pass over them. Summaries add exactly."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from calibrant.core.stats import kernels, masks
from calibrant.core.stats.histogram import Histogram
from calibrant.errors import CalibrantError

DEFAULT_DECAY = 0.01  # trustformers' default, and that of PyTorch's MovingAverageMinMaxObserver
COUNTER_TYPE: type[np.unsignedinteger] = np.uint32  # wider counters would halve what the CPU's cache holds

_scratch = threading.local()


class Extremes(NamedTuple):
    """The extremes of one update, which moving averages need in order.

    `decay` is their weight in those averages. `position` and `digest` are their batch's; updates made by hand have
    neither, and keep the order in which they came.
    """

    low: float
    high: float
    decay: float = DEFAULT_DECAY
    position: int = -1
    digest: int = 0


@dataclass(frozen=True, eq=False)
class Summary:
    """The distribution of some values.

    Args:
        histogram: Counts of the finite values.
        low: The lowest of them; infinity if there are none.
        high: The highest of them; minus infinity if there are none.
        total: Their sum. It is a fraction, so that adding summaries is exact and their order cannot matter.
        squares: The sum of their squares.
        nans: How many values were NaN.
        infinities: How many were infinite.
    """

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

    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """A value for each bin in use, never beyond the extremes, and the bin's count."""
        centres, counts = self.histogram.points()
        return np.clip(centres, self.low, self.high), counts

    def percentile(self, p: float) -> float:
        """Interpolates between the two nearest ranks, as NumPy does. The summary must not be empty."""
        values, counts = self.points()
        last_rank = self.histogram.total - 1
        position = last_rank * (p / 100)
        ranks = np.array([math.floor(position), math.ceil(position)])
        from_bins = values[np.searchsorted(np.cumsum(counts), ranks, side="right")]
        below, above = np.select([ranks == 0, ranks == last_rank], [self.low, self.high], from_bins)
        return float(below + (position - ranks[0]) * (above - below))

    def without_masks(self) -> Summary:
        """This summary less its masks; itself if it has none. The sums are then those of the bins' centres."""
        kept = masks.without_masks(self.histogram)
        if kept is self.histogram:
            return self
        lowest, highest = kept.span()
        values, counts = kept.points()
        return replace(
            self,
            histogram=kept,
            low=max(self.low, lowest),
            high=min(self.high, highest),
            total=Fraction(values @ counts),
            squares=Fraction(values**2 @ counts),
        )

    def magnitudes(self) -> Summary:
        """The summary of the absolute values. Where signs are mixed, its minimum and its sum come from the bins."""
        if self.low >= 0:
            return self
        histogram = self.histogram.magnitudes()
        if self.high <= 0:
            return replace(self, histogram=histogram, low=abs(self.high), high=-self.low, total=-self.total)
        smallest, _ = histogram.span()
        values, counts = histogram.points()
        largest = max(-self.low, self.high)
        return replace(self, histogram=histogram, low=smallest, high=largest, total=Fraction(values @ counts))

    def scalars(self) -> dict[str, Any]:
        """All but the histogram's arrays, as files hold it. JSON has no infinity, so empty extremes are null."""
        is_empty = not self.histogram.total
        return {
            "min_val": None if is_empty else self.low,
            "max_val": None if is_empty else self.high,
            "exact_sums": [self.total.as_integer_ratio(), self.squares.as_integer_ratio()],
            "zeros": self.histogram.zeros,
            "nan_count": self.nans,
            "inf_count": self.infinities,
        }

    @classmethod
    def restore(cls, scalars: dict[str, Any], bins: np.ndarray, counts: np.ndarray) -> Summary:
        """The summary with these `scalars()` and this histogram. Raises ValueError if counting cannot give them."""
        histogram = Histogram(bins, counts, int(scalars["zeros"]))
        histogram.check()
        total, squares = (Fraction(int(above), int(below)) for above, below in scalars["exact_sums"])
        nans = int(scalars["nan_count"])
        infinities = int(scalars["inf_count"])
        if not histogram.total:
            return cls(nans=nans, infinities=infinities)
        low = float(scalars["min_val"])
        high = float(scalars["max_val"])
        if not low <= high:
            raise ValueError("a minimum is above its maximum")
        return cls(histogram, low, high, total, squares, nans, infinities)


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
    """Count the values of anything that `as_float32` takes."""
    values = as_float32(tensor).reshape(-1)
    if not values.size:
        return Summary()
    most_in_a_counter = np.iinfo(COUNTER_TYPE).max
    if values.size > most_in_a_counter:
        return summarize(values[:most_in_a_counter]) + summarize(values[most_in_a_counter:])

    # The thread's table is taken away while in use, so that an interrupt cannot leave counts for the next tensor.
    table = vars(_scratch).pop("table", None)
    if table is None:
        table = np.zeros(kernels.BINS, COUNTER_TYPE)
    values.flags.writeable = False  # one compiled signature serves read-only and writable arrays
    low, high, total, squares = kernels.count(values, table)
    histogram = Histogram(*kernels.drain(table))
    _scratch.table = table

    if math.isfinite(low) and math.isfinite(high):
        # Adding zero turns -0.0 into 0.0, so that the order of the values cannot show.
        return Summary(histogram, low + 0.0, high + 0.0, Fraction(total), Fraction(squares))
    finite = values[np.isfinite(values)]
    nans = int(np.isnan(values).sum())
    return replace(summarize(finite), nans=nans, infinities=values.size - finite.size - nans)
