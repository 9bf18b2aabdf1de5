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


class Scales(NamedTuple):
    """A scale and an offset for each of some blocks, as float32 arrays of one shape. Unused offsets are zero."""

    scale: np.ndarray
    offset: np.ndarray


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
    def dequantize(self, matrix: BlockMatrix) -> np.ndarray:
        """The float32 values that a runtime computes.

        Args:
            matrix: A matrix in this format.
        """

    @abstractmethod
    def pack(self, matrix: BlockMatrix) -> np.ndarray:
        """The bytes of each row, as uint8 of shape (rows, bytes).

        Args:
            matrix: A matrix in this format.
        """


class ScaledFormat(BlockFormat):
    """A format with levels, and a scale for each block.

    Attributes:
        levels: The integers that codes stand for, in ascending order.
        block_size: How many neighbouring weights share a scale. None means the whole row.
        has_offset: Whether blocks have an offset too.
        signed_scale: Whether a scale may be negative, which mirrors the levels.
    """

    if TYPE_CHECKING:

        @property
        def levels(self) -> Sequence[int]: ...
        @property
        def block_size(self) -> int | None: ...
        @property
        def has_offset(self) -> bool: ...
        @property
        def signed_scale(self) -> bool: ...

    def units(self, spanning: Scales) -> Scales:
        """For each block, the steps in which its scale and offset are stored. They are zero where these are floats.

        Args:
            spanning: Scales that span the blocks' weights, of shape (rows, blocks).
        """
        zeros = np.zeros_like(spanning.scale)
        return Scales(zeros, zeros)

    @abstractmethod
    def storable(self, wanted: Scales, units: Scales) -> Scales:
        """The nearest scales and offsets that the format can store.

        Args:
            wanted: Any scales and offsets.
            units: The blocks' `units`, which broadcast against them.
        """

    def dequantize(self, matrix: BlockMatrix) -> np.ndarray:
        columns = matrix.shape[1]
        block_size = min(self.block_size or columns, columns)
        values = np.array(self.levels, np.float32)[matrix.codes]
        values *= matrix.scale.repeat(block_size, axis=1)[:, :columns]
        if self.has_offset:
            values += matrix.offset.repeat(block_size, axis=1)[:, :columns]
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

    def round(self, weights: np.ndarray) -> BlockMatrix:
        """The nearest values.

        Args:
            weights: A matrix within `largest_weight`.
        """
        none = np.zeros((len(weights), 0), np.float32)
        return BlockMatrix(self, weights.astype(np.float16), none, none, Scales(none, none))

    def dequantize(self, matrix: BlockMatrix) -> np.ndarray:
        return matrix.codes.astype(np.float32)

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
    codes: np.ndarray
    scale: np.ndarray
    offset: np.ndarray
    units: Scales

    @classmethod
    def stacked(cls, parts: Sequence[BlockMatrix]) -> BlockMatrix:
        """One matrix with the rows of several.

        Args:
            parts: Matrices of one format and width.
        """
        units = Scales(
            np.concatenate([part.units.scale for part in parts]),
            np.concatenate([part.units.offset for part in parts]),
        )
        return cls(
            parts[0].format,
            np.concatenate([part.codes for part in parts]),
            np.concatenate([part.scale for part in parts]),
            np.concatenate([part.offset for part in parts]),
            units,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The rows and columns."""
        return self.codes.shape

    def dequantize(self) -> np.ndarray:
        """The float32 values that a runtime computes."""
        return self.format.dequantize(self)

    def pack(self) -> np.ndarray:
        """The bytes of each row, as uint8 of shape (rows, bytes)."""
        return self.format.pack(self)


def rounded_to(float_type: type, values: np.ndarray) -> np.ndarray:
    """The nearest finite values of a narrower float type, as float32.

    Args:
        float_type: Such as `np.float16`.
        values: float32 values.
    """
    largest = float(ml_dtypes.finfo(float_type).max)
    return np.clip(values, -largest, largest).astype(float_type).astype(np.float32)
