"""Reads the JSON that the `ActivationStats` of trustformers 0.1.1 saves.

Its extremes, sums, count and averages are taken as they are. Its histogram has 1,000 even bins, each a pair of the
last value that fell in it and a count. The whole count is put at that value, as trustformers' own percentile does.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from calibrant.core.stats.histogram import Histogram
from calibrant.core.stats.summary import Extremes, Summary
from calibrant.errors import warn

_KEYS = {"min_val", "max_val", "sum", "sum_squares", "count", "histogram", "ema_min", "ema_max"}
_BINS_IN_RANGE = 999  # the last of the 1,000 holds only the maximum


def is_tensor(document: Any) -> bool:
    """Whether this is one tensor's statistics. Calibrant's own have the same keys, and more."""
    return isinstance(document, dict) and document.keys() == _KEYS


def is_calibration(document: Any) -> bool:
    """Whether this is what `save_calibration` writes: each layer's statistics under its name."""
    return isinstance(document, dict) and bool(document) and all(map(is_tensor, document.values()))


def read_tensor(fields: dict[str, Any], origin: object) -> tuple[Summary, list[Extremes]]:
    """One tensor's summary and updates. `origin` names it in warnings. Raises ValueError if it is malformed."""
    count = _count(fields["count"])
    if count == 0:
        return Summary(), []
    low = _float32(fields["min_val"])
    high = _float32(fields["max_val"])
    if low > high:
        raise ValueError("min_val is above max_val")
    total = Fraction(float(fields["sum"]))

    values = np.clip([_float32(value) for value, _ in fields["histogram"]], low, high)
    counts = np.array([_count(times) for _, times in fields["histogram"]], np.int64)
    unbinned = count - int(counts.sum())
    if unbinned < 0:
        raise ValueError("the histogram holds more values than count says")
    if unbinned:
        # Nothing is binned while all values so far are equal. What that value was follows from the sum.
        constant = (float(total) - values @ counts) / unbinned
        values = np.append(values, np.clip(constant, low, high))
        counts = np.append(counts, unbinned)

    # Squares are formed in float32, and their sum is saved as null if one overflows.
    squares = values**2 @ counts if fields["sum_squares"] is None else fields["sum_squares"]
    summary = Summary(Histogram.of_points(values, counts), low, high, total, Fraction(float(squares)))
    if not _bins_agree_with_sums(summary):
        warn(
            f"{origin} has a histogram that contradicts its sums, since trustformers does not move old counts when the "
            "range grows. Use the method 'minmax' with it, or observe the data again with Calibrant."
        )
    # Each update's extremes are not saved. These two give the overall extremes, and then the saved averages.
    averages = Extremes(_float32(fields["ema_min"]), _float32(fields["ema_max"]), decay=1.0)
    return summary, [Extremes(low, high), averages]


def _bins_agree_with_sums(summary: Summary) -> bool:
    """Moving each value within its bin cannot move the mean or the root mean square by more than a bin's width."""
    values, counts = summary.points()
    count = summary.histogram.total
    their_width = (summary.high - summary.low) / _BINS_IN_RANGE
    our_width = max(-summary.low, summary.high) * 2**-9
    mean_error = values @ counts / count - float(summary.total / count)
    rms_error = math.sqrt(values**2 @ counts / count) - math.sqrt(summary.squares / count)
    return max(abs(mean_error), abs(rms_error)) <= their_width + our_width


def _float32(number: float) -> float:
    """Rust prints the shortest decimal that rounds to the float32, so it must be rounded again."""
    with np.errstate(over="ignore"):
        rounded = float(np.float32(float(number)))
    if not math.isfinite(rounded):
        raise ValueError(f"{number!r} is not a finite float32")
    return rounded + 0.0


def _count(number: int) -> int:
    if type(number) is not int or number < 0:
        raise ValueError(f"{number!r} is not a count")
    return number
