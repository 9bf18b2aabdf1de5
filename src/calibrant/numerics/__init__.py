"""Number formats, schemes, scales and rounding."""

from calibrant.numerics.formats import FORMATS, NumberFormat, number_format
from calibrant.numerics.grid import Grid
from calibrant.numerics.scheme import Scheme

__all__ = ["FORMATS", "Grid", "NumberFormat", "Scheme", "number_format"]
