"""Number formats, schemes, scales and rounding."""

from calibrant.core.numerics.formats import FORMATS, FloatFormat, IntegerFormat, NumberFormat, number_format
from calibrant.core.numerics.scales import scale_and_zero_point
from calibrant.core.numerics.scheme import Grid, Scheme

__all__ = [
    "FORMATS",
    "FloatFormat",
    "Grid",
    "IntegerFormat",
    "NumberFormat",
    "Scheme",
    "number_format",
    "scale_and_zero_point",
]
