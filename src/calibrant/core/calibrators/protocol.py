"""What a calibrator is, and the checks on what goes into one and what comes out."""

import math
from typing import Protocol, runtime_checkable

from calibrant.core.numerics import Scheme
from calibrant.core.stats import ActivationStats
from calibrant.core.stats.activation import check_not_empty
from calibrant.errors import CalibrantError


@runtime_checkable
class Calibrator(Protocol):
    """Anything with `compute_range`. Pass an instance wherever a method's name is taken; no base class is needed."""

    def compute_range(self, stats: ActivationStats, scheme: Scheme) -> tuple[float, float]:
        """The lowest and highest value to represent; those beyond are clipped. The range is then widened to hold zero.

        Args:
            stats: The tensor's statistics. Start from `stats.without_masks()`.
            scheme: How it is to be quantized. `scheme.grid(low, high).snap(values)` tries a range out.
        """


def real_values(stats: ActivationStats) -> ActivationStats:
    """The statistics that a range is chosen from: those without masks. Raises if they are empty."""
    check_not_empty(stats)
    return stats.without_masks()


def checked_range(method: Calibrator, stats: ActivationStats, scheme: Scheme, tensor: str) -> tuple[float, float]:
    """`method.compute_range`, refusing a result that is no range. `tensor` is the name for the error."""
    result = method.compute_range(stats, scheme)
    try:
        low, high = map(float, result)
    except (TypeError, ValueError):
        raise CalibrantError(
            f"{method!r} gave {result!r:.80} for {tensor!r}. It must return two numbers, the lower first."
        ) from None
    if not (math.isfinite(low) and math.isfinite(high) and low <= high):
        raise CalibrantError(
            f"{method!r} gave the range ({low}, {high}) for {tensor!r}. It must return finite values, the lower first."
        )
    return low, high
