"""Number formats, schemes, scales and rounding."""

from calibrant.numerics.formats import FORMATS, FloatFormat, IntegerFormat, NumberFormat, number_format
from calibrant.numerics.scales import scale_and_zero_point
from calibrant.numerics.scheme import Grid, Scheme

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
