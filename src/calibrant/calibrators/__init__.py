"""Calibrators: pure functions from a tensor's statistics to the range to quantize.

They use only the public members of `ActivationStats` and `Scheme`, as a user's own calibrator does.
"""

from calibrant.calibrators.entropy import Entropy
from calibrant.calibrators.extremes import BatchPercentile, MinMax, MovingAverage
from calibrant.calibrators.groups import ranges_of_groups
from calibrant.calibrators.mse import MSE
from calibrant.calibrators.names import CALIBRATORS, as_calibrator
from calibrant.calibrators.percentile import Percentile
from calibrant.calibrators.protocol import Calibrator, checked_range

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
