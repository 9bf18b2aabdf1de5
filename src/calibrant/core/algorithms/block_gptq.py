"""GPTQ for formats with blocks, with each block's scale searched when its turn comes.

The blocks are rounded from the busiest to the quietest, and so are the columns within each, with error feedback
(`gptq`). Each block's scale is the best of those that the format can store (`scale_search`). A codebook's
block is rounded a vector at a time (`vector_search`).
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from calibrant.core.algorithms.gptq import Span
from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.algorithms.scale_search import RoundedSpan, best_rounding, extremes, round_span, spanning_scales
from calibrant.core.algorithms.vector_search import best_vectors
from calibrant.core.numerics.arrays import Array, beside, cast, contiguous, library_of, zeros_beside
from calibrant.core.numerics.blocks import BlockMatrix, ScaledFormat, Scales
from calibrant.core.numerics.codebooks import CodebookType

# Trying a scale with feedback takes time in proportion to the block's width. Wider blocks get theirs without it.
_WIDEST_SPAN = 128
_PANEL = 256  # columns that get their feedback from all later panels in one product


def block_gptq(weights: Array, number: ScaledFormat, hessian: Hessian) -> BlockMatrix:
    """A `WeightMethod`. Without correlations in the Hessian, only the search for scales is left."""
    block_size = min(number.block_size or weights.shape[1], weights.shape[1])
    blocks = _in_blocks(weights, block_size)
    units = number.units(spanning_scales(number, *extremes(blocks, axis=2)))
    if hessian.gram is None:
        return _all_blocks_at_once(blocks, number, hessian, units)

    codes = cast(zeros_beside(weights, *weights.shape[::-1]), np.uint8)
    scale = library_of(weights).zeros_like(units.scale)
    offset = library_of(weights).zeros_like(units.scale)
    for columns, rounding in _roundings(weights, number, hessian, units, block_size):
        codes[beside(weights, columns)] = number.codes_of(rounding.levels)
        block = columns[0] // block_size
        scale[:, block] = rounding.scales.scale
        offset[:, block] = rounding.scales.offset
    return BlockMatrix(number, contiguous(codes.T), scale, offset, units)


def _best(number: ScaledFormat, span: Span, units: Scales, places: np.ndarray) -> RoundedSpan:
    """`places` are those of the span's columns in their block."""
    if isinstance(number, CodebookType):
        return best_vectors(number, span, units, places)
    return best_rounding(number, span, units)


def _in_blocks(matrix: Array, block_size: int) -> Array:
    """As (rows, blocks, block_size). Zeros fill a last block that is shorter."""
    if missing := -matrix.shape[1] % block_size:
        matrix = library_of(matrix).hstack([matrix, zeros_beside(matrix, len(matrix), missing)])
    return matrix.reshape(len(matrix), -1, block_size)


def _all_blocks_at_once(blocks: Array, number: ScaledFormat, hessian: Hessian, units: Scales) -> BlockMatrix:
    """Without feedback the blocks are independent, so each is rounded as a row of its own."""
    rows, count, block_size = blocks.shape
    importance = _in_blocks(beside(blocks, hessian.importance[None]), block_size)
    importance = library_of(blocks).broadcast_to(importance, blocks.shape).reshape(-1, block_size).T
    weights = contiguous(blocks.reshape(-1, block_size).T)
    flat_units = Scales(units.scale.reshape(-1), units.offset.reshape(-1))
    rounding = _best(number, Span(weights, weights, contiguous(importance)), flat_units, np.arange(block_size))
    codes = number.codes_of(rounding.levels).T.reshape(rows, -1)[:, : len(hessian.importance)]
    scale, offset = (each.reshape(rows, count) for each in rounding.scales)
    return BlockMatrix(number, contiguous(codes), scale, offset, units)


def _roundings(
    weights: Array, number: ScaledFormat, hessian: Hessian, units: Scales, block_size: int
) -> Iterator[tuple[np.ndarray, RoundedSpan]]:
    """Each block, or each part of a wide one, as it is rounded: the numbers of its columns, and the result."""
    factor = hessian.factor(block_size)
    order = factor.columns
    errors = contiguous(weights.T)[beside(weights, order)][None]  # a column holds its weights until it is rounded
    from_later_panels = library_of(weights).zeros_like(errors)
    panel = slice(len(order), len(order))

    def span(own: slice) -> Span:
        nonlocal panel
        if own.start < panel.start:
            panel = slice(max(own.stop - _PANEL, 0), own.stop)
            from_later_panels[:, panel] = factor.feedback(errors, panel, slice(panel.stop, None))
        wanted = errors[:, own] + from_later_panels[:, own] + factor.feedback(errors, own, slice(own.stop, panel.stop))
        return Span(errors[0, own], wanted[0], factor.diagonal[0, own, None], factor.lower[0, own, own])

    block_stop = len(order)
    for columns in reversed(hessian.blocks(block_size)):
        block_start = block_stop - len(columns)
        block = columns[0] // block_size
        block_units = Scales(units.scale[:, block], units.offset[:, block])
        frozen = None
        if len(columns) > _WIDEST_SPAN:
            whole = errors[0, block_start:block_stop]
            plain = Span(whole, whole, beside(weights, hessian.importance[columns, None]))
            frozen = best_rounding(number, plain, block_units).scales
        for stop in range(block_stop, block_start, -_WIDEST_SPAN):
            own = slice(max(stop - _WIDEST_SPAN, block_start), stop)
            if frozen is None:
                rounding = _best(number, span(own), block_units, order[own] % block_size)
            else:
                rounding = round_span(number, span(own), frozen)
            errors[0, own] -= rounding.values()
            yield order[own], rounding
        block_stop = block_start
