"""Looks at some of a layer's outputs in place of all."""

import math

from calibrant.core.numerics.arrays import Array


def evenly_spaced_rows(matrix: Array, most: int) -> Array:
    return matrix[:: math.ceil(len(matrix) / most)]
