"""Looks at some of a layer's outputs in place of all."""

import math

import numpy as np


def evenly_spaced_rows(matrix: np.ndarray, most: int) -> np.ndarray:
    return matrix[:: math.ceil(len(matrix) / most)]
