"""Evenly spaced integers with a scale for each group of weights: those of compressed-tensors, and those of ONNX."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np

from calibrant.core.numerics.arrays import Array
from calibrant.core.numerics.blocks import BlockMatrix, ScaledFormat, Scales, rounded_to
from calibrant.core.numerics.formats import bit_fields
from calibrant.core.numerics.scales import SMALLEST_SCALE, middle_code
from calibrant.core.numerics.scheme import Grid, Scheme
from calibrant.errors import choose

_SCALE_TYPES: dict[str, type] = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}
_LARGEST_WEIGHT = 1e36  # the width of a range, and a weight with its feedback, must stay within float32


@dataclass(frozen=True)
class IntegerBlocks(ScaledFormat):
    """The blocks or channels of an integer scheme. An offset is a whole number of steps, as a zero point makes it.

    Negative scales would round a little finer, but vLLM's Marlin kernel reads them as unsigned when it runs with int8
    activations (vllm-project/vllm issue 48905).

    Args:
        scheme: A scheme of at most 8 bits for a matrix, with a scale for each row or for each block along it.
        scale_type: The type in which scales are stored: "bfloat16", "float16" or "float32".
    """

    scheme: Scheme
    scale_type: str = "float32"

    signed_scale = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale_type", choose("type of scale", self.scale_type, _SCALE_TYPES))

    @classmethod
    def symmetric(cls, bits: int, block_size: int | None = None, scale_type: str = "float32") -> IntegerBlocks:
        """As compressed-tensors stores them. Without a block size, each row has one scale."""
        if block_size is None:
            return cls(Scheme(f"int{bits}", symmetric=True, granularity="channel"), scale_type)
        return cls(Scheme(f"int{bits}", symmetric=True, granularity="block", block_size=block_size), scale_type)

    @property
    def bits(self) -> int:
        return self.scheme.format.bits

    @property
    def _scale_info(self) -> np.finfo:
        return ml_dtypes.finfo(_SCALE_TYPES[self.scale_type])

    @cached_property
    def name(self) -> str:
        return self.scheme.dtype

    @cached_property
    def levels(self) -> Sequence[int]:
        lowest, highest = self.scheme.bounds
        return range(lowest - self._middle, highest - self._middle + 1)

    @property
    def _middle(self) -> int:
        """The integer that level 0 is stored as."""
        return middle_code(self.scheme.bounds)

    @cached_property
    def block_size(self) -> int | None:
        return self.scheme.block_size if self.scheme.granularity == "block" else None

    @cached_property
    def has_offset(self) -> bool:
        return not self.scheme.symmetric

    @property
    def largest_weight(self) -> float:
        return min(float(self._scale_info.max), _LARGEST_WEIGHT)

    def storable(self, wanted: Scales, units: Scales) -> Scales:
        smallest = max(float(self._scale_info.smallest_subnormal), SMALLEST_SCALE)
        scale = rounded_to(_SCALE_TYPES[self.scale_type], wanted.scale.clip(min=smallest))
        if not self.has_offset:
            return Scales(scale, wanted.offset)
        return Scales(scale, -scale * self._level_of_zero(Scales(scale, wanted.offset)))

    def _level_of_zero(self, scales: Scales) -> Array:
        with np.errstate(over="ignore"):
            return (-scales.offset / scales.scale).round().clip(self.levels[0], self.levels[-1])

    def grid_and_codes(self, matrix: BlockMatrix) -> tuple[Grid, np.ndarray]:
        """The same values as a plan holds them.

        Args:
            matrix: A matrix in this format.
        """
        zero_point = self._level_of_zero(Scales(matrix.scale, matrix.offset)).astype(np.int32) + self._middle
        codes: np.ndarray = (matrix.codes.astype(np.int16) + self.scheme.bounds[0]).astype(self.scheme.format.storage)
        if self.block_size is None:
            return Grid(self.scheme, matrix.scale[:, 0], zero_point[:, 0]), codes
        return Grid(self.scheme, matrix.scale, zero_point), codes

    @property
    def bits_per_weight(self) -> float:
        if self.block_size is None:
            return self.bits
        return self.bits + self._bits_per_block / self.block_size

    @property
    def _bits_per_block(self) -> int:
        return self._scale_info.bits + self.bits * self.has_offset

    def fits(self, columns: int) -> bool:
        return True  # the last block may be shorter

    def nbytes(self, shape: Sequence[int]) -> int:
        rows, columns = shape
        blocks = math.ceil(columns / (self.block_size or columns))
        return rows * (columns * self.bits + blocks * self._bits_per_block) // 8

    def pack(self, matrix: BlockMatrix) -> np.ndarray:
        """The codes alone, counted from the lowest, and the first in the lowest bits. The scales are stored apart."""
        return bit_fields(matrix.codes, self.bits, run=1)
