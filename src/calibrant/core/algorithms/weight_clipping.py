"""The clipping search for weights of few bits: a narrower range clips a block's largest, and rounds the rest finer.

Each block takes the range that minimizes the sum over its columns c of energy_c * (w_c - q_c) ** 2.
"""

import numpy as np

from calibrant.core.numerics import Grid, Scheme

# Shares of the full range. Each costs one rounding of the whole matrix.
_SHRINKS = (1.0, 0.94, 0.88, 0.82, 0.76)


def clipped_grid(matrix: np.ndarray, energy: np.ndarray, scheme: Scheme) -> Grid:
    """`energy` is the mean square of each column's input, or any multiple of it."""
    low, high = scheme.extremes(matrix)
    if scheme.granularity == "tensor":
        return scheme.grid(low, high)
    width = matrix.shape[1]
    block_starts = np.arange(0, width, scheme.block_size if scheme.granularity == "block" else width)
    column_weights = (energy / (energy.max() + 1e-30)).astype(np.float32)
    block_errors = []
    for shrink in _SHRINKS:
        error = scheme.grid(low * shrink, high * shrink).snap(matrix) - matrix
        block_errors.append(np.add.reduceat(error * error * column_weights, block_starts, axis=1).reshape(low.shape))
    best = np.array(_SHRINKS, np.float32)[np.argmin(block_errors, axis=0)]
    return scheme.grid(low * best, high * best)
