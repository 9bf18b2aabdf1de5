"""Weights that are small floats, with a scale for each block: FP8, MXFP4 and NVFP4."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np

from calibrant.core.numerics.arrays import Array, beside, cast, contiguous, library_of, looked_up
from calibrant.core.numerics.blocks import BlockMatrix, ScaledFormat, Scales, rounded_to
from calibrant.core.numerics.formats import bit_fields, float_levels

FP4 = ml_dtypes.float4_e2m1fn
FP8 = ml_dtypes.float8_e4m3fn
POWER_OF_TWO = ml_dtypes.float8_e8m0fnu

_LARGEST_WEIGHT = 1e30
_EXPONENTS = (-126, 100)  # of a power of two. Kernels may flush a smaller one to zero.
# A block's largest weight may well go to the level 4 in place of 6, since none lies between (Cook et al. 2025, "Four
# Over Six").
_FP4_SHARES = (1.0, 0.86, 0.93, 1.08, 1.2, 1.35, 1.5, 1.62)
_POWER_SHARES = (2**0.5, 2**-0.5)  # which round to the powers of two above and below
_FP8_SHARES = (1.0, 1.15, 1.32, 1.52)  # all else is the same again in each octave


@dataclass(frozen=True)
class FloatBlocks(ScaledFormat):
    """Levels that are the values of a small float type.

    Args:
        name: What `--weights` calls it.
        element_type: That of the weights: `FP4` or `FP8`.
        block_size: How many weights share a scale. None means the whole row.
        scale_type: That of the scales: `POWER_OF_TWO`, `FP8`, or a wider float.
        global_scale: What all the stored scales are divided by. NVFP4 has one for each tensor.
    """

    name: str
    element_type: type
    block_size: int | None
    scale_type: type
    global_scale: float = 1.0

    has_offset = False
    signed_scale = False

    @cached_property
    def levels(self) -> Sequence[float]:
        return tuple(float_levels(self.element_type).tolist())

    @property
    def scale_shares(self) -> Sequence[float]:
        if self.scale_type is POWER_OF_TWO:
            return _POWER_SHARES
        return _FP4_SHARES if self.element_type is FP4 else _FP8_SHARES

    @property
    def bits(self) -> int:
        return ml_dtypes.finfo(self.element_type).bits

    @property
    def bits_per_weight(self) -> float:
        return self.bits + (self._scale_bits / self.block_size if self.block_size else 0)

    @property
    def _scale_bits(self) -> int:
        return 8 * np.dtype(self.scale_type).itemsize

    @property
    def largest_weight(self) -> float:
        return min(float(ml_dtypes.finfo(self.scale_type).max) / self.global_scale * self.levels[-1], _LARGEST_WEIGHT)

    def fits(self, columns: int) -> bool:
        return (
            self.element_type is FP8 or columns % (self.block_size or columns) == 0
        )  # ONNX's last block may be shorter

    def nbytes(self, shape: Sequence[int]) -> int:
        rows, columns = shape
        return rows * (columns * self.bits + columns // (self.block_size or columns) * self._scale_bits) // 8

    def storable(self, wanted: Scales, units: Scales) -> Scales:
        return Scales(self.stored_scales(wanted.scale) / self.global_scale, wanted.offset)

    def stored_scales(self, scales: Array) -> Array:
        """The nearest positive values of `scale_type` to these times the global scale, as float32.

        Args:
            scales: Any.
        """
        if self.scale_type is POWER_OF_TWO:
            lowest, highest = (math.ldexp(1, exponent) for exponent in _EXPONENTS)
            return 2 ** library_of(scales).log2(scales.clip(lowest, highest)).round()
        smallest = max(float(ml_dtypes.finfo(self.scale_type).smallest_subnormal), math.ldexp(1, _EXPONENTS[0]))
        return rounded_to(self.scale_type, (scales * self.global_scale).clip(min=smallest))

    def codes_of(self, levels: Array) -> Array:
        table = beside(levels, float_levels(self.element_type))
        return cast(library_of(levels).searchsorted(table, contiguous(levels)), np.uint8)

    def elements(self, matrix: BlockMatrix) -> np.ndarray:
        """Each weight's bits as `element_type` has them, in a byte of its own.

        Args:
            matrix: A matrix in this format, held by NumPy.
        """
        return looked_up(float_levels(self.element_type).astype(self.element_type).view(np.uint8), matrix.codes)

    def pack(self, matrix: BlockMatrix) -> np.ndarray:
        """The weights alone, the first in the lowest bits. The scales are stored apart."""
        return bit_fields(self.elements(matrix), self.bits, run=1)
