"""The tensor types of GGUF, as ggml lays them out.

The plain types store a float16 scale for each 32 weights. The two-level types store one for each *superblock* of 256,
and a small integer multiple of it for each block within. Offsets, where there are any, are stored in the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from calibrant.core.numerics.arrays import Array, cast, library_of
from calibrant.core.numerics.blocks import BlockFormat, BlockMatrix, HalfPrecision, ScaledFormat, Scales, rounded_to
from calibrant.core.numerics.codebooks import CODEBOOK_TYPES
from calibrant.core.numerics.float_blocks import FP4, POWER_OF_TWO, FloatBlocks
from calibrant.core.numerics.formats import bit_fields
from calibrant.core.numerics.superblocks import SUPERBLOCK, float16_bytes, least_unit

# Closer together near zero, where most weights are.
_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class _Fields(NamedTuple):
    """What a type stores, as uint8 with one row for each of its records: a block, or a superblock."""

    codes: np.ndarray
    scale: np.ndarray  # the two bytes of a float16
    offset: np.ndarray
    scale_multiples: np.ndarray  # counted from the lowest; only two-level types have them
    offset_multiples: np.ndarray


@dataclass(frozen=True)
class PlainType(ScaledFormat):
    """Blocks of 32 weights with a float16 scale, and perhaps a float16 offset.

    Args:
        name: ggml's name, in lower case.
        levels: The integers that codes stand for.
        record_bytes: The size of one block.
        layout: Gives the parts of a block's bytes, in order.
        has_offset: Whether blocks have an offset.
    """

    name: str
    levels: Sequence[int]
    record_bytes: int
    layout: Callable[[_Fields], list[np.ndarray]]
    has_offset: bool = False

    block_size = 32
    signed_scale = True

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.record_bytes / self.block_size

    def fits(self, columns: int) -> bool:
        return columns % self.block_size == 0

    def storable(self, wanted: Scales, units: Scales) -> Scales:
        offset = rounded_to(np.float16, wanted.offset) if self.has_offset else wanted.offset
        return Scales(rounded_to(np.float16, wanted.scale), offset)

    def pack(self, matrix: BlockMatrix) -> np.ndarray:
        codes = matrix.codes.reshape(-1, self.block_size)
        none = codes[:, :0]
        fields = _Fields(codes, float16_bytes(matrix.scale), float16_bytes(matrix.offset), none, none)
        return np.hstack(self.layout(fields)).reshape(len(matrix.codes), -1)


@dataclass(frozen=True)
class TwoLevelType(ScaledFormat):
    """Superblocks of 256 weights, whose blocks' scales are integer multiples of one float16.

    Args:
        name: ggml's name, in lower case.
        levels: The integers that codes stand for.
        block_size: How many weights share a multiple.
        multiples: The multiples that can be stored.
        record_bytes: The size of one superblock.
        layout: Gives the parts of a superblock's bytes, in order.
        has_offset: Whether blocks have an offset. It is a multiple of a second float16, and is subtracted.
    """

    name: str
    levels: Sequence[int]
    block_size: int
    multiples: range
    record_bytes: int
    layout: Callable[[_Fields], list[np.ndarray]]
    has_offset: bool = False

    @cached_property
    def signed_scale(self) -> bool:
        return self.multiples[0] < 0

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.record_bytes / SUPERBLOCK

    @property
    def _blocks_per_record(self) -> int:
        return SUPERBLOCK // self.block_size

    def fits(self, columns: int) -> bool:
        return columns % SUPERBLOCK == 0

    def units(self, spanning: Scales) -> Scales:
        scale, offset = (least_unit(each, self._blocks_per_record, self.multiples[-1]) for each in spanning)
        return Scales(scale, -offset)

    def storable(self, wanted: Scales, units: Scales) -> Scales:
        scale = self._multiple(wanted.scale, units.scale) * units.scale
        if not self.has_offset:
            return Scales(scale, wanted.offset)
        return Scales(scale, self._multiple(wanted.offset, units.offset) * units.offset)

    def _multiple(self, values: Array, unit: Array) -> Array:
        ratio = values / library_of(unit).where(unit == 0, math.inf, unit)
        return cast(ratio.clip(self.multiples[0], self.multiples[-1]).round(), np.int8)

    def pack(self, matrix: BlockMatrix) -> np.ndarray:
        def from_lowest(values: np.ndarray, unit: np.ndarray) -> np.ndarray:
            multiple = self._multiple(values, unit).astype(np.int16)
            return (multiple - self.multiples[0]).astype(np.uint8).reshape(-1, self._blocks_per_record)

        units = matrix.units
        fields = _Fields(
            matrix.codes.reshape(-1, SUPERBLOCK),
            float16_bytes(units.scale[:, :: self._blocks_per_record]),
            float16_bytes(-units.offset[:, :: self._blocks_per_record]),
            from_lowest(matrix.scale, units.scale),
            from_lowest(matrix.offset, units.offset),
        )
        return np.hstack(self.layout(fields)).reshape(len(matrix.codes), -1)


@dataclass(frozen=True)
class Mxfp4Type(FloatBlocks):
    """MXFP4, with each block's scale before its weights."""

    def pack(self, matrix: BlockMatrix) -> np.ndarray:
        scale = matrix.scale.astype(POWER_OF_TWO).reshape(-1, 1).view(np.uint8)
        weights = bit_fields(self.elements(matrix).reshape(len(scale), -1), 4, run=16)
        return np.hstack([scale, weights]).reshape(len(matrix.codes), -1)


def _q4_0(fields: _Fields) -> list[np.ndarray]:
    return [fields.scale, bit_fields(fields.codes, 4, run=16)]


def _q4_1(fields: _Fields) -> list[np.ndarray]:
    return [fields.scale, fields.offset, bit_fields(fields.codes, 4, run=16)]


def _q5_0(fields: _Fields) -> list[np.ndarray]:
    return [fields.scale, bit_fields(fields.codes >> 4, 1, run=1), bit_fields(fields.codes, 4, run=16)]


def _q5_1(fields: _Fields) -> list[np.ndarray]:
    scale, *codes = _q5_0(fields)
    return [scale, fields.offset, *codes]


def _q8_0(fields: _Fields) -> list[np.ndarray]:
    return [fields.scale, fields.codes - np.uint8(127)]  # wraps around to two's complement


def _q2_k(fields: _Fields) -> list[np.ndarray]:
    multiples = fields.scale_multiples | fields.offset_multiples << 4
    return [multiples, bit_fields(fields.codes, 2, run=32), fields.scale, fields.offset]


def _q3_k(fields: _Fields) -> list[np.ndarray]:
    return [
        bit_fields(fields.codes >> 2, 1, run=32),
        bit_fields(fields.codes, 2, run=32),
        bit_fields(fields.scale_multiples, 4, run=8),
        bit_fields(fields.scale_multiples >> 4, 2, run=4),
        fields.scale,
    ]


def _q4_k(fields: _Fields) -> list[np.ndarray]:
    # The first four blocks' multiples get six bits of a byte each. The others' are split over the bits that are left.
    first_scales, last_scales = np.hsplit(fields.scale_multiples, 2)
    first_offsets, last_offsets = np.hsplit(fields.offset_multiples, 2)
    return [
        fields.scale,
        fields.offset,
        first_scales | (last_scales >> 4 << 6),
        first_offsets | (last_offsets >> 4 << 6),
        bit_fields(np.hstack([last_scales, last_offsets]), 4, run=4),
        bit_fields(fields.codes, 4, run=32),
    ]


def _q5_k(fields: _Fields) -> list[np.ndarray]:
    *scales, low_bits = _q4_k(fields)
    return [*scales, bit_fields(fields.codes >> 4, 1, run=32), low_bits]


def _q6_k(fields: _Fields) -> list[np.ndarray]:
    return [
        bit_fields(fields.codes, 4, run=64),
        bit_fields(fields.codes >> 4, 2, run=32),
        fields.scale_multiples - np.uint8(128),  # wraps around to two's complement
        fields.scale,
    ]


def _iq4_xs(fields: _Fields) -> list[np.ndarray]:
    return [
        fields.scale,
        bit_fields(fields.scale_multiples >> 4, 2, run=1),
        bit_fields(fields.scale_multiples, 4, run=1),
        bit_fields(fields.codes, 4, run=16),
    ]


GGUF_TYPES: dict[str, BlockFormat] = {
    entry.name: entry
    for entry in (
        HalfPrecision(),
        # ggml never writes -128, so its kernels need not be able to negate it.
        PlainType("q8_0", range(-127, 128), record_bytes=34, layout=_q8_0),
        TwoLevelType("q6_k", range(-32, 32), 16, range(-128, 128), record_bytes=210, layout=_q6_k),
        PlainType("q5_1", range(32), record_bytes=24, layout=_q5_1, has_offset=True),
        TwoLevelType("q5_k", range(32), 32, range(64), record_bytes=176, layout=_q5_k, has_offset=True),
        PlainType("q5_0", range(-16, 16), record_bytes=22, layout=_q5_0),
        PlainType("q4_1", range(16), record_bytes=20, layout=_q4_1, has_offset=True),
        TwoLevelType("q4_k", range(16), 32, range(64), record_bytes=144, layout=_q4_k, has_offset=True),
        PlainType("iq4_nl", _NONLINEAR_LEVELS, record_bytes=18, layout=_q4_0),
        PlainType("q4_0", range(-8, 8), record_bytes=18, layout=_q4_0),
        TwoLevelType("iq4_xs", _NONLINEAR_LEVELS, 32, range(-32, 32), record_bytes=136, layout=_iq4_xs),
        TwoLevelType("q3_k", range(-4, 4), 16, range(-32, 32), record_bytes=110, layout=_q3_k),
        TwoLevelType("q2_k", range(4), 16, range(16), record_bytes=84, layout=_q2_k, has_offset=True),
        Mxfp4Type("mxfp4", FP4, 32, POWER_OF_TWO),
        *CODEBOOK_TYPES,
    )
}
