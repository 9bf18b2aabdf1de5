"""Formats that store a weight matrix in blocks along its rows, each with its own scale.

A weight's *code* picks one of the format's *levels*, and stands for

    scale * levels[code] + offset

The scale and the offset are themselves stored in few bits. A format says which of them it can store, so that the
solver rounds the weights against exactly the values that a runtime will compute.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import ml_dtypes
import numpy as np

from calibrant.core.numerics.arrays import Array, beside, cast, library_of, looked_up, repeated, to_numpy, zeros_beside


class Scales(NamedTuple):
    """A scale and an offset for each of some blocks, as float32 arrays of one shape. Unused offsets are zero."""

    scale: Array
    offset: Array


class BlockFormat(ABC):
    """A way to store a matrix of (outputs, inputs), in which each row stands alone."""

    if TYPE_CHECKING:  # read-only, so that a format may have either a field or a property

        @property
        def name(self) -> str: ...

    @property
    @abstractmethod
    def bits_per_weight(self) -> float:
        """The bits that a weight takes, with its share of a block's scale."""

    @property
    def largest_weight(self) -> float:
        """The magnitude up to which any weight can be stored."""
        return float(np.finfo(np.float16).max)

    @abstractmethod
    def fits(self, columns: int) -> bool:
        """Whether rows of this length can be stored.

        Args:
            columns: The number of the matrix's inputs.
        """

    def nbytes(self, shape: Sequence[int]) -> int:
        """The bytes that a matrix takes, with its scales.

        Args:
            shape: Its rows and columns.
        """
        rows, columns = shape
        return rows * round(columns * self.bits_per_weight / 8)

    @abstractmethod
    def dequantize(self, matrix: BlockMatrix) -> Array:
        """The float32 values that a runtime computes.

        Args:
            matrix: A matrix in this format.
        """

    @abstractmethod
    def pack(self, matrix: BlockMatrix) -> np.ndarray:
        """The bytes of each row, as uint8 of shape (rows, bytes).

        Args:
            matrix: A matrix in this format, held by NumPy.
        """


class ScaledFormat(BlockFormat):
    """A format with levels, and a scale for each block.

    Attributes:
        levels: The numbers that codes stand for, in ascending order.
        block_size: How many neighbouring weights share a scale. None means the whole row.
        has_offset: Whether blocks have an offset too.
        signed_scale: Whether a scale may be negative, which mirrors the levels.
    """

    if TYPE_CHECKING:

        @property
        def levels(self) -> Sequence[float]: ...
        @property
        def block_size(self) -> int | None: ...
        @property
        def has_offset(self) -> bool: ...
        @property
        def signed_scale(self) -> bool: ...

    @property
    def scale_shares(self) -> Sequence[float] | None:
        """The multiples of a block's spanning scale that are worth trying, where they are not those of integers."""
        return None

    def units(self, spanning: Scales) -> Scales:
        """For each block, the steps in which its scale and offset are stored. They are zero where these are floats.

        Args:
            spanning: Scales that span the blocks' weights, of shape (rows, blocks).
        """
        zeros = library_of(spanning.scale).zeros_like(spanning.scale)
        return Scales(zeros, zeros)

    @abstractmethod
    def storable(self, wanted: Scales, units: Scales) -> Scales:
        """The nearest scales and offsets that the format can store.

        Args:
            wanted: Any scales and offsets.
            units: The blocks' `units`, which broadcast against them.
        """

    @property
    def is_evenly_spaced(self) -> bool:
        """Whether the levels are consecutive integers."""
        return self.levels[-1] - self.levels[0] + 1 == len(self.levels)

    def levels_of(self, codes: Array) -> Array:
        """The level of each code, as float32.

        Args:
            codes: Indices into `levels`.
        """
        if self.is_evenly_spaced:
            return cast(codes, np.float32) + self.levels[0]
        return looked_up(beside(codes, np.array(self.levels, np.float32)), codes)

    def codes_of(self, levels: Array) -> Array:
        """The code of each level, as uint8.

        Args:
            levels: Values from `levels`, as floats.
        """
        above_lowest = levels - self.levels[0]
        if self.is_evenly_spaced:
            return cast(above_lowest, np.uint8)
        table = np.searchsorted(self.levels, np.arange(self.levels[0], self.levels[-1] + 1)).astype(np.uint8)
        return looked_up(beside(levels, table), above_lowest)

    def dequantize(self, matrix: BlockMatrix) -> Array:
        columns = matrix.shape[1]
        block_size = min(self.block_size or columns, columns)
        values = self.levels_of(matrix.codes)
        values *= repeated(matrix.scale, block_size)[:, :columns]
        if self.has_offset:
            values += repeated(matrix.offset, block_size)[:, :columns]
        return values


@dataclass(frozen=True)
class HalfPrecision(BlockFormat):
    """Plain float16. Each code is its own value, and there are no scales."""

    name = "f16"

    @property
    def bits_per_weight(self) -> float:
        return 16

    def fits(self, columns: int) -> bool:
        return True

    def round(self, weights: Array) -> BlockMatrix:
        """The nearest values.

        Args:
            weights: A matrix within `largest_weight`.
        """
        none = zeros_beside(weights, len(weights), 0)
        return BlockMatrix(self, cast(weights, np.float16), none, none, Scales(none, none))

    def dequantize(self, matrix: BlockMatrix) -> Array:
        return cast(matrix.codes, np.float32)

    def pack(self, matrix: BlockMatrix) -> np.ndarray:
        return np.ascontiguousarray(matrix.codes, "<f2").view(np.uint8)


@dataclass(frozen=True, eq=False)
class BlockMatrix:
    """A rounded matrix.

    Args:
        format: How it is stored.
        codes: Each weight's index into the format's levels, as uint8 of shape (rows, columns).
        scale: float32 of shape (rows, blocks), exactly as stored.
        offset: The same for the offsets.
        units: The steps in which they are stored, of the same shape.
    """

    format: BlockFormat
    codes: Array
    scale: Array
    offset: Array
    units: Scales

    @classmethod
    def stacked(cls, parts: Sequence[BlockMatrix]) -> BlockMatrix:
        """One matrix with the rows of several.

        Args:
            parts: Matrices of one format and width.
        """
        join = library_of(parts[0].codes).concatenate
        units = Scales(
            join([part.units.scale for part in parts]),
            join([part.units.offset for part in parts]),
        )
        return cls(
            parts[0].format,
            join([part.codes for part in parts]),
            join([part.scale for part in parts]),
            join([part.offset for part in parts]),
            units,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The rows and columns."""
        return tuple(self.codes.shape)

    def select(self, rows: Array) -> BlockMatrix:
        """Some of its rows.

        Args:
            rows: Their numbers.
        """
        units = Scales(self.units.scale[rows], self.units.offset[rows])
        return BlockMatrix(self.format, self.codes[rows], self.scale[rows], self.offset[rows], units)

    def in_numpy(self) -> BlockMatrix:
        """The same matrix, held by NumPy."""
        units = Scales(*map(to_numpy, self.units))
        return BlockMatrix(self.format, to_numpy(self.codes), to_numpy(self.scale), to_numpy(self.offset), units)

    def dequantize(self) -> Array:
        """The float32 values that a runtime computes."""
        return self.format.dequantize(self)

    def pack(self) -> np.ndarray:
        """The bytes of each row, as uint8 of shape (rows, bytes)."""
        return self.format.pack(self.in_numpy())


def rounded_to(float_type: type, values: Array) -> Array:
    """The nearest finite values of a narrower float type, as float32.

    Args:
        float_type: Such as `np.float16`.
        values: float32 values.
    """
    largest = float(ml_dtypes.finfo(float_type).max)
    return cast(cast(values.clip(-largest, largest), float_type), np.float32)
