"""What GGUF's types with two levels of scales share: a float16 *unit* for each superblock of 256 weights."""

import numpy as np

from calibrant.core.numerics.arrays import Array, cast, dtype_for, library_of, repeated

SUPERBLOCK = 256


def least_unit(values: Array, blocks: int, highest_multiple: int) -> Array:
    """For each block, the least float16 whose highest multiple reaches the largest value of its superblock.

    Args:
        values: One for each block, of shape (rows, blocks of a row).
        blocks: How many make a superblock.
        highest_multiple: That can be stored.
    """
    exact = library_of(values).amax(abs(values).reshape(len(values), -1, blocks), axis=2) / highest_multiple
    nearest = cast(exact, np.float16)
    # Units are often subnormal, where rounding down would clip the largest block, or lose all of them.
    bits = nearest.view(dtype_for(values, np.int16)) + cast(nearest < exact, np.int16)
    return repeated(cast(bits.view(nearest.dtype), np.float32), blocks)


def float16_bytes(values: np.ndarray) -> np.ndarray:
    return values.astype("<f2").reshape(-1, 1).view(np.uint8)
