"""The weight solver for formats with blocks: GGUF's types, compressed-tensors' groups, and int4 in ONNX and PyTorch.

1. The weight is moved so as to undo some of the error that earlier layers left (`Hessian.correction`).
2. A `WeightMethod` rounds it. The default is `block_gptq`, followed by coordinate `descent`.

Rows are solved in chunks, side by side. With `row_feedback` they go in stages, each of which makes up for the earlier.
"""

from __future__ import annotations

import math

import numpy as np

from calibrant.core.algorithms.block_gptq import block_gptq
from calibrant.core.algorithms.descent import Descent
from calibrant.core.algorithms.gptq import round_with_feedback
from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.algorithms.row_feedback import RowFeedback, stages_of
from calibrant.core.algorithms.sampling import evenly_spaced_rows
from calibrant.core.algorithms.weight_method import WeightMethod
from calibrant.core.numerics import Grid, Scheme
from calibrant.core.numerics.arrays import Array, beside, cast, is_on_cpu, product, to_numpy, zeros_beside
from calibrant.core.numerics.blocks import BlockFormat, BlockMatrix, HalfPrecision, ScaledFormat
from calibrant.core.numerics.float_blocks import FloatBlocks
from calibrant.core.numerics.integer_blocks import IntegerBlocks
from calibrant.errors import CalibrantError
from calibrant.support.parallel import even_slices, parallel_map

DEFAULT_METHOD: WeightMethod = Descent(block_gptq)

# Of the correction, where the data does not choose it. All of it fits the calibration text too closely: on SmolLM2-135M
# in int4, it leaves a tenth more KL divergence on held-out text.
USUAL_STRENGTH = 0.6
# Of the weight, in one task. More take more memory and leave cores idle; fewer spend more time between the products.
_ROWS_AT_ONCE = 768
_WEIGHTS_AT_ONCE = 1 << 22
_WEIGHTS_AT_ONCE_ON_A_GPU = 1 << 26
_SAMPLED_ROWS = 32  # for an estimate; more are slower, and rank formats of nearly equal error more surely


def round_blocks(
    matrix: Array,
    number: BlockFormat,
    hessian: Hessian | None = None,
    strength: float = USUAL_STRENGTH,
    row_feedback: RowFeedback | None = None,
    method: WeightMethod = DEFAULT_METHOD,
) -> BlockMatrix:
    """Round a weight so that the layer's output stays close to the float model's. The result is on its device.

    Args:
        matrix: The weight, of shape (outputs, inputs).
        number: The format to round to.
        hessian: What is known of the layer's input. Without it, the weights themselves stay close.
        strength: The share of the correction that is applied.
        row_feedback: How the rows make up for each other, if they do.
        method: How to round.
    """
    _check_width(matrix, number)
    known = hessian or Hessian.of_energy(np.ones(matrix.shape[1]))
    if known.gram and isinstance(number, ScaledFormat):
        known.factor(block_size_of(number, matrix))  # here, where all threads can help

    def corrected(rows: slice | Array) -> Array:
        weights = _checked_weights(matrix[rows], number)
        if isinstance(number, ScaledFormat) and known.has_drift and strength:
            return weights + strength * known.correction(weights, rows, block_size_of(number, weights))
        return weights

    def round_part(rows: slice) -> BlockMatrix:
        return _round_rows(corrected(rows), number, known, method)

    if row_feedback is None:
        return BlockMatrix.stacked(parallel_map(round_part, _row_parts(matrix, len(matrix))))

    order, directions, shares = row_feedback.order, row_feedback.directions, row_feedback.shares
    earlier_errors = zeros_beside(directions, directions.shape[1], matrix.shape[1])  # along the directions

    def round_with_share(places: slice) -> tuple[BlockMatrix, Array]:
        wanted = corrected(beside(matrix, order[places]))
        rounded = _round_rows(wanted + product(shares[places], earlier_errors), number, known, method)
        return rounded, product(directions[places].T, wanted - rounded.dequantize())

    parts = []
    for stage in stages_of(len(matrix)):
        tasks = _row_parts(matrix, stage.stop - stage.start)
        tasks = [slice(stage.start + task.start, stage.start + task.stop) for task in tasks]
        for rounded, errors in parallel_map(round_with_share, tasks):
            parts.append(rounded)
            earlier_errors += errors
    return BlockMatrix.stacked(parts).select(beside(matrix, np.argsort(order)))


def estimated_error(matrix: Array, number: BlockFormat, hessian: Hessian | None = None) -> float:
    """The squared error that rounding adds to one row of the layer's output, from a sample of the weight's rows.

    Args:
        matrix: The weight, of shape (outputs, inputs).
        number: The format to round to.
        hessian: What is known of the layer's input. Without it, each channel has a mean square of 1.
    """
    _check_width(matrix, number)
    known = hessian or Hessian.of_energy(np.ones(matrix.shape[1]))
    sample = _checked_weights(evenly_spaced_rows(matrix, _SAMPLED_ROWS), number)
    if known.gram is None and is_on_cpu(sample):  # NumPy starts a small operation much faster
        sample = to_numpy(sample)
    errors = _round_rows(sample, number, known, DEFAULT_METHOD).dequantize() - sample
    return known.output_error(errors) * len(matrix) / len(sample)


def round_low_bit(
    matrix: np.ndarray, hessian: Hessian, scheme: Scheme, *, clipping: bool = True
) -> tuple[Grid, np.ndarray]:
    """Round a weight to a scheme's grid, and give that with the codes.

    Args:
        matrix: The weight, of shape (outputs, inputs).
        hessian: What is known of the layer's input.
        scheme: The number format, and which weights share a scale.
        clipping: Search the scales, rather than span each block's weights.
    """
    if clipping and _has_scales_to_search(scheme):
        if scheme.format.is_float:
            block_size = scheme.block_size if scheme.granularity == "block" else None
            floats = FloatBlocks(scheme.dtype, scheme.format.element_type, block_size, np.float32)
            rounded = round_blocks(matrix, floats, hessian)
            scale = rounded.scale if block_size else rounded.scale[:, 0]
            return Grid(scheme, scale, np.zeros(scale.shape, np.int32)), floats.elements(rounded).view(
                floats.element_type
            )
        number = IntegerBlocks(scheme)
        return number.grid_and_codes(round_blocks(matrix, number, hessian))

    width = matrix.shape[1]
    wanted = matrix + USUAL_STRENGTH * hessian.correction(matrix, slice(None), width)
    grid = scheme.fit(wanted)
    if hessian.gram is None:
        return grid, grid.quantize(wanted)
    return grid, round_with_feedback(wanted, grid, [hessian.factor(width)])


def clipped_grid(matrix: np.ndarray, energy: np.ndarray, scheme: Scheme) -> Grid:
    """The grid with searched scales, for rounding that follows later. `energy` is each input's mean square."""
    if not _has_scales_to_search(scheme):
        return scheme.fit(matrix)
    grid, _ = round_low_bit(matrix, Hessian.of_energy(energy), scheme)
    return grid


def _has_scales_to_search(scheme: Scheme) -> bool:
    return scheme.granularity != "tensor"


def _round_rows(weights: Array, number: BlockFormat, hessian: Hessian, method: WeightMethod) -> BlockMatrix:
    if isinstance(number, HalfPrecision):
        return number.round(weights)
    assert isinstance(number, ScaledFormat)
    return method(weights, number, hessian)


def _check_width(matrix: Array, number: BlockFormat) -> None:
    if not number.fits(matrix.shape[1]):
        raise CalibrantError(
            f"Rows of {matrix.shape[1]} weights do not divide into the blocks of {number.name}. Choose another format."
        )


def _checked_weights(matrix: Array, number: BlockFormat) -> Array:
    weights = cast(matrix, np.float32)
    peak = float(abs(weights).max())
    if not math.isfinite(peak):
        raise CalibrantError("A weight holds NaN or infinity. Check the model that it came from.")
    if peak > number.largest_weight:
        raise CalibrantError(
            f"A weight of {peak:g} is beyond the {number.largest_weight:g} that {number.name} can store. "
            "Check the model that it came from, or choose another format."
        )
    return weights


def block_size_of(number: BlockFormat, weights: Array) -> int:
    """How many neighbouring weights share a scale."""
    return (number.block_size if isinstance(number, ScaledFormat) else None) or weights.shape[1]


def _row_parts(matrix: Array, rows: int) -> list[slice]:
    """The tasks into which this many of the matrix's rows are cut."""
    columns = matrix.shape[1]
    if not is_on_cpu(matrix):
        return even_slices(rows, max(_WEIGHTS_AT_ONCE_ON_A_GPU // columns, 1))
    return even_slices(rows, max(min(_WEIGHTS_AT_ONCE // columns, _ROWS_AT_ONCE), 1))
