"""GPTQ for formats with blocks, with each block's scale searched when its turn comes.

The blocks are rounded from the busiest to the quietest, and so are the columns within each, with error feedback
(`gptq`). Each block's scale is the best of those that the format can store (`scale_search`).
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from calibrant.core.algorithms.gptq import Span
from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.algorithms.scale_search import RoundedSpan, best_rounding, round_span, spanning_scales
from calibrant.core.numerics.blocks import BlockMatrix, ScaledFormat, Scales

# Trying a scale with feedback takes time in proportion to the block's width. Wider blocks get theirs without it.
_WIDEST_SPAN = 128


def block_gptq(weights: np.ndarray, number: ScaledFormat, hessian: Hessian) -> BlockMatrix:
    """A `WeightMethod`. Without correlations in the Hessian, only the search for scales is left."""
    block_size = number.block_size or weights.shape[1]
    starts = np.arange(0, weights.shape[1], block_size)
    low = np.minimum.reduceat(weights, starts, axis=1).clip(max=0)
    high = np.maximum.reduceat(weights, starts, axis=1).clip(min=0)
    units = number.units(spanning_scales(number, low, high))

    code_of_level = np.searchsorted(number.levels, range(number.levels[0], number.levels[-1] + 1)).astype(np.uint8)
    codes = np.empty(weights.shape[::-1], np.uint8)
    scale = np.empty_like(low)
    offset = np.empty_like(low)
    for columns, rounding in _roundings(weights, number, hessian, units):
        codes[columns] = code_of_level.take((rounding.levels - number.levels[0]).astype(np.intp))
        block = columns[0] // block_size
        scale[:, block] = rounding.scales.scale
        offset[:, block] = rounding.scales.offset
    return BlockMatrix(number, np.ascontiguousarray(codes.T), scale, offset, units)


def _roundings(
    weights: np.ndarray, number: ScaledFormat, hessian: Hessian, units: Scales
) -> Iterator[tuple[np.ndarray, RoundedSpan]]:
    """Each block, or each part of a wide one, as it is rounded: the numbers of its columns, and the result."""
    block_size = number.block_size or weights.shape[1]
    blocks = hessian.blocks(block_size)
    order = np.concatenate(blocks)
    factor = hessian.factor(block_size) if hessian.gram else None
    errors = np.ascontiguousarray(weights.T[order])  # each column holds its weights until it is rounded

    def plain_span(start: int, stop: int) -> Span:
        return Span(errors[start:stop], errors[start:stop], hessian.importance[order[start:stop]])

    def span(start: int, stop: int) -> Span:
        if factor is None:
            return plain_span(start, stop)
        wanted = factor.with_feedback(errors[None], start, stop)[0]
        lower = np.ascontiguousarray(factor.lower[0, start:stop, start:stop])
        return Span(errors[start:stop], wanted, factor.diagonal[0, start:stop], lower)

    block_stop = len(order)
    for columns in reversed(blocks):
        block_start = block_stop - len(columns)
        block = columns[0] // block_size
        block_units = Scales(units.scale[:, block], units.offset[:, block])
        is_wide = len(columns) > _WIDEST_SPAN
        frozen = best_rounding(number, plain_span(block_start, block_stop), block_units).scales if is_wide else None
        for stop in range(block_stop, block_start, -_WIDEST_SPAN):
            start = max(stop - _WIDEST_SPAN, block_start)
            if frozen is None:
                rounding = best_rounding(number, span(start, stop), block_units)
            else:
                rounding = round_span(number, span(start, stop), frozen)
            errors[start:stop] -= rounding.values()
            yield order[start:stop], rounding
        block_stop = block_start
