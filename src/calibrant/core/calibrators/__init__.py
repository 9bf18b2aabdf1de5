"""Calibrators: pure functions from a tensor's statistics to the range to quantize.

They use only the public members of `ActivationStats` and `Scheme`, as a user's own calibrator does.
"""

from calibrant.core.calibrators.entropy import Entropy
from calibrant.core.calibrators.extremes import BatchPercentile, MinMax, MovingAverage
from calibrant.core.calibrators.groups import ranges_of_groups
from calibrant.core.calibrators.mse import MSE
from calibrant.core.calibrators.names import CALIBRATORS, as_calibrator
from calibrant.core.calibrators.percentile import Percentile
from calibrant.core.calibrators.protocol import Calibrator, checked_range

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
    "ranges_of_groups",
]
