"""The scale and zero point that map a range of values onto a range of codes.

With the range first widened to hold zero (Jacob et al. 2018, "Quantization and Training of Neural Networks for
Efficient Integer-Arithmetic-Only Inference"):

    affine:     scale = (high - low) / (highest - lowest)         zero_point = lowest + round(-low / scale)
    symmetric:  scale = max(-low, high) / (highest - middle)      zero_point = middle

`middle` is 0 for signed codes, and the code halfway up (128 for uint8) for unsigned ones.
"""

import numpy as np
from numpy.typing import ArrayLike

from calibrant.errors import CalibrantError

# Some kernels flush smaller scales to zero, and then divide by them.
SMALLEST_SCALE = float(np.finfo(np.float32).tiny)


def scale_and_zero_point(
    low: ArrayLike, high: ArrayLike, bounds: tuple[int, int], symmetric: bool, min_scale: ArrayLike = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """A float32 scale and an int32 zero point for each range. A range that holds only zero gets a scale of 1.

    Args:
        low: The lowest value of each range.
        high: The highest value of each range.
        bounds: The lowest and highest code.
        symmetric: Put zero at the middle code.
        min_scale: No scale is smaller than this.
    """
    below_zero = -np.minimum(np.asarray(low, np.float64), 0)
    above_zero = np.maximum(np.asarray(high, np.float64), 0)
    if not (np.isfinite(below_zero).all() and np.isfinite(above_zero).all()):
        raise CalibrantError("A range to quantize holds NaN or infinity. Check the values that it came from.")
    lowest, highest = bounds
    if symmetric:
        middle = middle_code(bounds)
        scale = _usable(np.maximum(below_zero, above_zero) / (highest - middle), min_scale)
        zero_point = np.full(scale.shape, middle)
    else:
        scale = _usable((below_zero + above_zero) / (highest - lowest), min_scale)
        zero_point = np.clip(np.rint(below_zero / scale) + lowest, lowest, highest)
    return np.asarray(scale, np.float32), np.asarray(zero_point, np.int32)


def middle_code(bounds: tuple[int, int]) -> int:
    """The zero point of a symmetric grid.

    Args:
        bounds: The lowest and highest code.
    """
    lowest, highest = bounds
    return 0 if lowest < 0 else highest // 2 + 1


def _usable(scale: np.ndarray, min_scale: ArrayLike) -> np.ndarray:
    scale = np.maximum(scale, min_scale)
    return np.where(scale > 0, np.maximum(scale, SMALLEST_SCALE), 1.0)
