"""Bias correction: cancel the mean error that rounding leaves in a layer's output."""

import numpy as np


def response(matrix: np.ndarray, row: np.ndarray, groups: int = 1) -> np.ndarray:
    """The layer's output for one row of input, without its bias."""
    return (matrix.reshape(groups, len(matrix) // groups, -1) @ row.reshape(groups, -1, 1)).ravel()


def bias_correction(matrix: np.ndarray, rounded: np.ndarray, mean: np.ndarray, groups: int = 1) -> np.ndarray:
    return response(matrix - rounded, mean.astype(np.float32), groups)
