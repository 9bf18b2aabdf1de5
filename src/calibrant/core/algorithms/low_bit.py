"""The weight solver for formats with blocks: GGUF's types, compressed-tensors' groups, and int4 in ONNX and PyTorch.

1. The weight is moved so as to undo some of the error that earlier layers left (`InputMoments.correction`).
2. Its blocks are rounded from the busiest to the quietest, and so are the columns within each, with GPTQ's error
   feedback (`gptq`).
3. Each block's scale is searched when its turn comes, among those that the format can store (`scale_search`).
4. Coordinate descent moves the codes that later columns have made a poor choice (`descent`).

Without a Gram matrix only the third step is left. Rows do not depend on each other, so they are solved in chunks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from calibrant.core.algorithms.descent import descended
from calibrant.core.algorithms.gptq import round_with_feedback
from calibrant.core.algorithms.input_moments import InputMoments
from calibrant.core.algorithms.sampling import evenly_spaced_rows
from calibrant.core.algorithms.scale_search import Rounding, Span, best_rounding, round_span, spanning_scales
from calibrant.core.algorithms.weight_clipping import clipped_grid
from calibrant.core.numerics import Grid, Scheme
from calibrant.core.numerics.blocks import BlockFormat, BlockMatrix, HalfPrecision, ScaledFormat, Scales
from calibrant.core.numerics.groups import SchemeGroups
from calibrant.errors import CalibrantError
from calibrant.support.parallel import parallel_map

__all__ = ["InputMoments", "estimated_error", "round_blocks", "round_low_bit"]

# Of the correction. All of it fits the calibration text too closely: on SmolLM2-135M in int4, it leaves a tenth more
# KL divergence on held-out text.
_DRIFT_SHARE = 0.6
_ROWS_AT_ONCE = 512  # of the weight, on one thread; more take more memory
# Trying a scale with feedback takes time in proportion to the block's width. Wider blocks get theirs without it.
_WIDEST_SPAN = 128
_SAMPLED_ROWS = 64  # for an estimate; more are slower, and rank formats of nearly equal error more surely


def round_blocks(
    matrix: np.ndarray, number: BlockFormat, moments: InputMoments | None = None, rows: slice = slice(None)
) -> BlockMatrix:
    """Round a weight so that the layer's output stays close to the float model's.

    Args:
        matrix: The weight, of shape (outputs, inputs).
        number: The format to round to.
        moments: What is known of the layer's input. Without it, the weights themselves stay close.
        rows: Which of the layer's outputs the matrix gives, if not all.
    """
    _check_width(matrix, number)
    known = moments or InputMoments.of_energy(np.ones(matrix.shape[1]))
    first_row = rows.start or 0

    def round_part(part: slice) -> BlockMatrix:
        weights = _checked_weights(matrix[part], number)
        if isinstance(number, ScaledFormat):
            outputs = slice(first_row + part.start, first_row + part.stop)
            weights = weights + _DRIFT_SHARE * known.correction(weights, outputs, _block_size(number, weights))
        return _round_rows(weights, number, known)

    return BlockMatrix.stacked(parallel_map(round_part, _even_parts(len(matrix))))


def estimated_error(matrix: np.ndarray, number: BlockFormat, moments: InputMoments | None = None) -> float:
    """The squared error that rounding adds to one row of the layer's output, from a sample of the weight's rows.

    Args:
        matrix: The weight, of shape (outputs, inputs).
        number: The format to round to.
        moments: What is known of the layer's input. Without it, each channel has a mean square of 1.
    """
    _check_width(matrix, number)
    known = moments or InputMoments.of_energy(np.ones(matrix.shape[1]))
    sample = _checked_weights(evenly_spaced_rows(matrix, _SAMPLED_ROWS), number)
    errors = _round_rows(sample, number, known).dequantize() - sample
    return known.output_error(errors) * len(matrix) / len(sample)


def round_low_bit(
    matrix: np.ndarray, moments: InputMoments, scheme: Scheme, *, clipping: bool = True
) -> tuple[Grid, np.ndarray]:
    """Round a weight to a scheme's grid, and give that with the codes.

    Args:
        matrix: The weight, of shape (outputs, inputs).
        moments: What is known of the layer's input. A float format takes them without a Gram matrix.
        scheme: The number format, and which weights share a scale.
        clipping: Search the scales, rather than span each block's weights.
    """
    if clipping and scheme.granularity != "tensor" and not scheme.format.is_float:
        number = SchemeGroups(scheme)
        return number.grid_and_codes(round_blocks(matrix, number, moments))

    width = matrix.shape[1]
    wanted = matrix + _DRIFT_SHARE * moments.correction(matrix, slice(None), width)
    grid = clipped_grid(wanted, moments.importance, scheme) if clipping else scheme.fit(wanted)
    if moments.gram is None:
        return grid, grid.quantize(wanted)
    return grid, round_with_feedback(wanted, grid, [moments.factor(width)])


def _check_width(matrix: np.ndarray, number: BlockFormat) -> None:
    if not number.fits(matrix.shape[1]):
        raise CalibrantError(
            f"Rows of {matrix.shape[1]} weights do not divide into the blocks of {number.name}. Choose another format."
        )


def _checked_weights(matrix: np.ndarray, number: BlockFormat) -> np.ndarray:
    weights = np.asarray(matrix, np.float32)
    peak = float(np.abs(weights).max())
    if not math.isfinite(peak):
        raise CalibrantError("A weight holds NaN or infinity. Check the model that it came from.")
    if peak > number.largest_weight:
        raise CalibrantError(
            f"A weight of {peak:g} is beyond the {number.largest_weight:g} that {number.name} can store. "
            "Check the model that it came from, or choose another format."
        )
    return weights


def _block_size(number: ScaledFormat, weights: np.ndarray) -> int:
    return number.block_size or weights.shape[1]


def _round_rows(weights: np.ndarray, number: BlockFormat, moments: InputMoments) -> BlockMatrix:
    if isinstance(number, HalfPrecision):
        return number.round(weights)
    assert isinstance(number, ScaledFormat)
    block_size = _block_size(number, weights)
    starts = np.arange(0, weights.shape[1], block_size)
    low = np.minimum.reduceat(weights, starts, axis=1).clip(max=0)
    high = np.maximum.reduceat(weights, starts, axis=1).clip(min=0)
    units = number.units(spanning_scales(number, low, high))

    code_of_level = np.searchsorted(number.levels, range(number.levels[0], number.levels[-1] + 1)).astype(np.uint8)
    codes = np.empty(weights.shape[::-1], np.uint8)
    scale = np.empty_like(low)
    offset = np.empty_like(low)
    for columns, rounding in _roundings(weights, number, moments, units):
        codes[columns] = code_of_level.take((rounding.levels - number.levels[0]).astype(np.intp))
        block = columns[0] // block_size
        scale[:, block] = rounding.scales.scale
        offset[:, block] = rounding.scales.offset
    rounded = BlockMatrix(number, np.ascontiguousarray(codes.T), scale, offset, units)
    return descended(rounded, weights, moments) if moments.gram else rounded


def _roundings(
    weights: np.ndarray, number: ScaledFormat, moments: InputMoments, units: Scales
) -> Iterator[tuple[np.ndarray, Rounding]]:
    """Each block, or each part of a wide one, as it is rounded: the numbers of its columns, and the result."""
    block_size = _block_size(number, weights)
    blocks = moments.blocks(block_size)
    order = np.concatenate(blocks)
    factor = moments.factor(block_size) if moments.gram else None
    errors = np.ascontiguousarray(weights.T[order])  # each column holds its weights until it is rounded

    def plain_span(start: int, stop: int) -> Span:
        return Span(errors[start:stop], errors[start:stop], moments.importance[order[start:stop]])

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


def _even_parts(count: int) -> list[slice]:
    """An even number of equal parts, so that two cores finish together."""
    part_count = 2 * math.ceil(count / (2 * _ROWS_AT_ONCE))
    size = math.ceil(count / part_count)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
