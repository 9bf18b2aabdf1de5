"""GGUF's IQ types below 4 bits, in which the magnitudes of 4 or 8 neighbouring weights are one entry of a codebook.

Signs are stored apart. Some types store only seven of each eight, and the last makes the number of negative ones even.
A block's scale is an odd multiple, from 1 to 31, of its superblock's unit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from calibrant.core.numerics.arrays import Array, library_of
from calibrant.core.numerics.blocks import BlockMatrix, ScaledFormat, Scales
from calibrant.core.numerics.formats import bit_fields
from calibrant.core.numerics.superblocks import SUPERBLOCK, float16_bytes, least_unit
from calibrant.errors import import_extra

SIGN_GROUP = 8  # weights whose signs share a byte

_HIGHEST_MULTIPLE = 31
# Of the unit. No entry has the largest magnitude throughout, so even weights need more than their spanning scale.
_HEADROOM = 1.25


class _Fields(NamedTuple):
    """What a type stores, with one row for each superblock."""

    unit: np.ndarray  # the two bytes of a float16
    entries: np.ndarray  # uint16: each vector's place in the codebook
    signs: np.ndarray  # a byte for each eight weights, with a bit set for each negative one
    multiples: np.ndarray  # each block's, as the n of 2n + 1


@dataclass(frozen=True)
class CodebookType(ScaledFormat):
    """Each weight has a code of its own until the matrix is packed, but only the codebook's vectors can be packed.

    Args:
        name: ggml's name, in lower case.
        block_size: How many weights share a multiple.
        record_bytes: The size of one superblock.
        layout: Gives the parts of a superblock's bytes, in order.
        unit_share: The unit, as a share of the float16 that is stored.
        has_even_signs: Each eight weights must have an even number of negative ones.
    """

    name: str
    block_size: int
    record_bytes: int
    layout: Callable[[_Fields], list[np.ndarray]]
    unit_share: float
    has_even_signs: bool

    has_offset = False
    signed_scale = False

    @cached_property
    def codebook(self) -> np.ndarray:
        """The magnitudes, as float32 of shape (entries, weights)."""
        ggml_type = getattr(import_extra("gguf.quants", "llm"), self.name.upper())
        ggml_type.init_grid()
        return ggml_type.grid[0, 0]

    @cached_property
    def levels(self) -> Sequence[int]:
        magnitudes = np.unique(self.codebook).astype(int)
        return (*(-magnitudes[::-1]).tolist(), *magnitudes.tolist())

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.record_bytes / SUPERBLOCK

    def fits(self, columns: int) -> bool:
        return columns % SUPERBLOCK == 0

    def units(self, spanning: Scales) -> Scales:
        stored = least_unit(
            spanning.scale * (_HEADROOM / self.unit_share), SUPERBLOCK // self.block_size, _HIGHEST_MULTIPLE
        )
        return Scales(stored * self.unit_share, spanning.offset)

    def storable(self, wanted: Scales, units: Scales) -> Scales:
        return Scales((2 * _half_multiple(wanted.scale, units.scale) + 1) * units.scale, wanted.offset)

    def pack(self, matrix: BlockMatrix) -> np.ndarray:
        levels = self.levels_of(matrix.codes).reshape(-1, SUPERBLOCK)
        signs = bit_fields((levels < 0).astype(np.uint8), 1, run=1)
        if self.has_even_signs and (np.bitwise_count(signs) % 2).any():
            raise ValueError(f"{self.name} cannot hold an odd number of negative weights among eight.")
        blocks = SUPERBLOCK // self.block_size
        fields = _Fields(
            float16_bytes(matrix.units.scale[:, ::blocks] / self.unit_share),
            self._entries(np.abs(levels)).reshape(len(levels), -1),
            signs,
            _half_multiple(matrix.scale, matrix.units.scale).astype(np.uint8).reshape(-1, blocks),
        )
        return np.hstack(self.layout(fields)).reshape(len(matrix.codes), -1)

    def _entries(self, magnitudes: np.ndarray) -> np.ndarray:
        """Each vector is looked up as one integer, with a byte for each magnitude."""
        size = self.codebook.shape[1]
        known, wanted = (
            np.ascontiguousarray(each, np.uint8).view(f"u{size}").ravel() for each in (self.codebook, magnitudes)
        )
        order = np.argsort(known)
        entries = order[np.searchsorted(known[order], wanted).clip(max=len(known) - 1)]
        if not np.array_equal(known[entries], wanted):
            raise ValueError(f"The codebook of {self.name} lacks some of these vectors.")
        return entries.astype(np.uint16)


def _half_multiple(scale: Array, unit: Array) -> Array:
    ratio = scale / library_of(unit).where(unit == 0, 1, unit)
    return ((ratio - 1) / 2).round().clip(0, _HIGHEST_MULTIPLE // 2)


def _signs_with_multiples(fields: _Fields) -> np.ndarray:
    """Four bytes for each block of 32: seven signs of each eight weights, and then the multiple."""
    signs = (fields.signs & 0x7F).astype("<u4").reshape(len(fields.signs), -1, 4)
    words = (
        np.bitwise_or.reduce(signs << np.array([0, 7, 14, 21], "<u4"), axis=2) | fields.multiples.astype("<u4") << 28
    )
    return words.view(np.uint8)


def _iq2_xxs(fields: _Fields) -> list[np.ndarray]:
    by_block = [
        each.reshape(len(each), -1, 4) for each in (fields.entries.astype(np.uint8), _signs_with_multiples(fields))
    ]
    return [fields.unit, np.concatenate(by_block, axis=2).reshape(len(fields.unit), -1)]


def _iq2_xs(fields: _Fields) -> list[np.ndarray]:
    words = fields.entries | (fields.signs & 0x7F).astype(np.uint16) << 9
    return [fields.unit, words.astype("<u2").view(np.uint8), bit_fields(fields.multiples, 4, run=1)]


def _iq2_s(fields: _Fields) -> list[np.ndarray]:
    high_bits = bit_fields((fields.entries >> 8).astype(np.uint8), 2, run=1)
    return [
        fields.unit,
        fields.entries.astype(np.uint8),
        fields.signs,
        high_bits,
        bit_fields(fields.multiples, 4, run=1),
    ]


def _iq3_xxs(fields: _Fields) -> list[np.ndarray]:
    return [fields.unit, fields.entries.astype(np.uint8), _signs_with_multiples(fields)]


def _iq3_s(fields: _Fields) -> list[np.ndarray]:
    high_bits = bit_fields((fields.entries >> 8).astype(np.uint8), 1, run=1)
    return [
        fields.unit,
        fields.entries.astype(np.uint8),
        high_bits,
        fields.signs,
        bit_fields(fields.multiples, 4, run=1),
    ]


CODEBOOK_TYPES = (
    CodebookType("iq3_s", 32, record_bytes=110, layout=_iq3_s, unit_share=1, has_even_signs=False),
    CodebookType("iq3_xxs", 32, record_bytes=98, layout=_iq3_xxs, unit_share=1 / 4, has_even_signs=True),
    CodebookType("iq2_s", 16, record_bytes=82, layout=_iq2_s, unit_share=1 / 8, has_even_signs=False),
    CodebookType("iq2_xs", 16, record_bytes=74, layout=_iq2_xs, unit_share=1 / 8, has_even_signs=True),
    CodebookType("iq2_xxs", 32, record_bytes=66, layout=_iq2_xxs, unit_share=1 / 8, has_even_signs=True),
)
