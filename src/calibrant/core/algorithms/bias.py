"""Bias correction: cancel the mean error that rounding leaves in a layer's output.

    b' = b + (W - Q) E[x]

Nagel et al. 2019, "Data-Free Quantization Through Weight Equalization and Bias Correction".
"""

import numpy as np


def bias_correction(matrix: np.ndarray, rounded: np.ndarray, mean: np.ndarray, groups: int = 1) -> np.ndarray:
    """What to add to the bias. `mean` is the mean row of the input, with the columns of all groups."""
    errors = (matrix - rounded).reshape(groups, len(matrix) // groups, -1)
    return (errors @ mean.astype(np.float32).reshape(groups, -1, 1)).ravel()
