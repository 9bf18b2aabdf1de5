"""Calibrators: pure functions from a tensor's statistics to the range to quantize."""

import math
from typing import Protocol, runtime_checkable

from calibrant.calibrators.entropy import Entropy
from calibrant.calibrators.extremes import BatchPercentile, MinMax, MovingAverage
from calibrant.calibrators.mse import MSE
from calibrant.calibrators.percentile import Percentile
from calibrant.errors import CalibrantError, choose
from calibrant.numerics import Scheme
from calibrant.stats import ActivationStats


@runtime_checkable
class Calibrator(Protocol):
    def compute_range(self, stats: ActivationStats, scheme: Scheme) -> tuple[float, float]:
        """The lowest and highest value to represent; those beyond are clipped."""


CALIBRATORS: dict[str, type[Calibrator]] = {
    "minmax": MinMax,
    "moving-average": MovingAverage,
    "percentile": Percentile,
    "batch-percentile": BatchPercentile,
    "entropy": Entropy,
    "mse": MSE,
}


def as_calibrator(method: Calibrator | str, other_names: tuple[str, ...] = ()) -> Calibrator:
    """The calibrator itself, or the one of this name with its default settings."""
    if isinstance(method, str):
        return CALIBRATORS[choose("method", method.replace("_", "-"), [*other_names, *CALIBRATORS])]()
    if isinstance(method, type) or not isinstance(method, Calibrator):
        raise CalibrantError(
            f"{method!r} is not a calibrator. Give a name such as 'entropy', or an object (not a class) with "
            "compute_range(stats, scheme)."
        )
    return method


def checked_range(method: Calibrator, stats: ActivationStats, scheme: Scheme, tensor: str) -> tuple[float, float]:
    low, high = map(float, method.compute_range(stats, scheme))
    if not (math.isfinite(low) and math.isfinite(high) and low <= high):
        raise CalibrantError(
            f"{method!r} gave the range ({low}, {high}) for {tensor!r}. It must return finite values, the lower first."
        )
    return low, high


__all__ = [
    "CALIBRATORS",
    "MSE",
    "BatchPercentile",
    "Calibrator",
    "Entropy",
    "MinMax",
    "MovingAverage",
    "Percentile",
    "as_calibrator",
    "checked_range",
]
