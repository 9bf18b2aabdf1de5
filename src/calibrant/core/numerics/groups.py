"""Evenly spaced integers with a scale for each group of weights: those of compressed-tensors, and those of ONNX."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np

from calibrant.core.numerics.blocks import BlockMatrix, ScaledFormat, Scales, bit_fields, rounded_to
from calibrant.core.numerics.scales import SMALLEST_SCALE, middle_code
from calibrant.core.numerics.scheme import Grid, Scheme
from calibrant.errors import CalibrantError, choose

_SCALE_TYPES: dict[str, type] = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}
_LARGEST_WEIGHT = 1e36  # the width of a range, and a weight with its feedback, must stay within float32


@dataclass(frozen=True)
class IntegerGroups(ScaledFormat):
    """Signed integers with a positive scale and no zero point, as compressed-tensors stores them.

    A code is the integer plus 2 ** (bits - 1). Negative scales would round a little finer, but vLLM's Marlin kernel
    reads them as unsigned when it runs with int8 activations (vllm-project/vllm issue 48905).

    Args:
        bits: 4 or 8.
        group_size: How many neighbouring weights share a scale. None means the whole row.
        scale_type: The type in which scales are stored: "bfloat16", "float16" or "float32".
    """

    bits: int
    group_size: int | None = None
    scale_type: str = "float32"

    has_offset = False
    signed_scale = False

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise CalibrantError(f"Groups of integers have 4 or 8 bits, not {self.bits}.")
        object.__setattr__(self, "scale_type", choose("type of scale", self.scale_type, _SCALE_TYPES))

    @cached_property
    def name(self) -> str:
        return f"int{self.bits}"

    @cached_property
    def levels(self) -> Sequence[int]:
        return range(-(2 ** (self.bits - 1)), 2 ** (self.bits - 1))

    @cached_property
    def block_size(self) -> int | None:
        return self.group_size

    @property
    def _scale_info(self) -> np.finfo:
        return ml_dtypes.finfo(_SCALE_TYPES[self.scale_type])

    @property
    def bits_per_weight(self) -> float:
        if self.group_size is None:
            return self.bits
        return self.bits + self._scale_info.bits / self.group_size

    @property
    def largest_weight(self) -> float:
        return min(float(self._scale_info.max), _LARGEST_WEIGHT)

    def fits(self, columns: int) -> bool:
        return columns % (self.group_size or 1) == 0 and columns * self.bits % 8 == 0

    def nbytes(self, shape: Sequence[int]) -> int:
        rows, columns = shape
        groups = columns // (self.group_size or columns)
        return rows * (columns * self.bits + groups * self._scale_info.bits) // 8

    def storable(self, wanted: Scales, units: Scales) -> Scales:
        smallest = max(float(self._scale_info.smallest_subnormal), SMALLEST_SCALE)
        scale = rounded_to(_SCALE_TYPES[self.scale_type], np.maximum(wanted.scale, smallest))
        return Scales(scale, wanted.offset)

    def pack(self, matrix: BlockMatrix) -> np.ndarray:
        """The codes alone, the first in the lowest bits. The scales are a tensor of their own."""
        return bit_fields(matrix.codes, self.bits, run=1)


@dataclass(frozen=True)
class SchemeGroups(ScaledFormat):
    """The blocks or channels of an integer scheme: float32 scales, and offsets that are a whole number of steps.

    Args:
        scheme: A scheme of at most 8 bits for a matrix, with a scale for each row or for each block along it.
    """

    scheme: Scheme

    signed_scale = False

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
        return _LARGEST_WEIGHT

    def storable(self, wanted: Scales, units: Scales) -> Scales:
        scale = np.maximum(wanted.scale, SMALLEST_SCALE)
        return Scales(scale, -scale * self._level_of_zero(Scales(scale, wanted.offset)))

    def _level_of_zero(self, scales: Scales) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.rint(-scales.offset / scales.scale).clip(self.levels[0], self.levels[-1])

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
        bits = self.scheme.format.bits
        if self.block_size is None:
            return bits
        return bits + (32 + bits * self.has_offset) / self.block_size

    def fits(self, columns: int) -> bool:
        return True  # the last block may be shorter

    def pack(self, matrix: BlockMatrix) -> np.ndarray:
        _, codes = self.grid_and_codes(matrix)
        return self.scheme.format.pack(codes).view(np.uint8)
