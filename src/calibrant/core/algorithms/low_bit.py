"""The weight solver for formats with blocks: GGUF's types, compressed-tensors' groups, and int4 in ONNX and PyTorch.

1. The weight is moved so as to undo some of the error that earlier layers left (`InputMoments.correction`).
2. A `WeightMethod` rounds it. The default is `block_gptq`, followed by coordinate `descent`.

Rows do not depend on each other, so they are solved in chunks.
"""

from __future__ import annotations

import math

import numpy as np

from calibrant.core.algorithms.block_gptq import block_gptq
from calibrant.core.algorithms.descent import Descent
from calibrant.core.algorithms.gptq import round_with_feedback
from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.algorithms.sampling import evenly_spaced_rows
from calibrant.core.algorithms.weight_method import WeightMethod
from calibrant.core.numerics import Grid, Scheme
from calibrant.core.numerics.blocks import BlockFormat, BlockMatrix, HalfPrecision, ScaledFormat
from calibrant.core.numerics.integer_blocks import IntegerBlocks
from calibrant.errors import CalibrantError
from calibrant.support.parallel import parallel_map

DEFAULT_METHOD: WeightMethod = Descent(block_gptq)

# Of the correction. All of it fits the calibration text too closely: on SmolLM2-135M in int4, it leaves a tenth more
# KL divergence on held-out text.
_DRIFT_SHARE = 0.6
_ROWS_AT_ONCE = 512  # of the weight, on one thread; more take more memory
_SAMPLED_ROWS = 64  # for an estimate; more are slower, and rank formats of nearly equal error more surely


def round_blocks(
    matrix: np.ndarray,
    number: BlockFormat,
    hessian: Hessian | None = None,
    rows: slice = slice(None),
    method: WeightMethod = DEFAULT_METHOD,
) -> BlockMatrix:
    """Round a weight so that the layer's output stays close to the float model's.

    Args:
        matrix: The weight, of shape (outputs, inputs).
        number: The format to round to.
        hessian: What is known of the layer's input. Without it, the weights themselves stay close.
        rows: Which of the layer's outputs the matrix gives, if not all.
        method: How to round.
    """
    _check_width(matrix, number)
    known = hessian or Hessian.of_energy(np.ones(matrix.shape[1]))
    first_row = rows.start or 0

    def round_part(part: slice) -> BlockMatrix:
        weights = _checked_weights(matrix[part], number)
        if isinstance(number, ScaledFormat):
            outputs = slice(first_row + part.start, first_row + part.stop)
            weights = weights + _DRIFT_SHARE * known.correction(weights, outputs, _block_size(number, weights))
        return _round_rows(weights, number, known, method)

    return BlockMatrix.stacked(parallel_map(round_part, _even_parts(len(matrix))))


def estimated_error(matrix: np.ndarray, number: BlockFormat, hessian: Hessian | None = None) -> float:
    """The squared error that rounding adds to one row of the layer's output, from a sample of the weight's rows.

    Args:
        matrix: The weight, of shape (outputs, inputs).
        number: The format to round to.
        hessian: What is known of the layer's input. Without it, each channel has a mean square of 1.
    """
    _check_width(matrix, number)
    known = hessian or Hessian.of_energy(np.ones(matrix.shape[1]))
    sample = _checked_weights(evenly_spaced_rows(matrix, _SAMPLED_ROWS), number)
    errors = _round_rows(sample, number, known, DEFAULT_METHOD).dequantize() - sample
    return known.output_error(errors) * len(matrix) / len(sample)


def round_low_bit(
    matrix: np.ndarray, hessian: Hessian, scheme: Scheme, *, clipping: bool = True
) -> tuple[Grid, np.ndarray]:
    """Round a weight to a scheme's grid, and give that with the codes.

    Args:
        matrix: The weight, of shape (outputs, inputs).
        hessian: What is known of the layer's input. A float format takes it without a Gram matrix.
        scheme: The number format, and which weights share a scale.
        clipping: Search the scales, rather than span each block's weights.
    """
    if clipping and _has_scales_to_search(scheme):
        number = IntegerBlocks(scheme)
        return number.grid_and_codes(round_blocks(matrix, number, hessian))

    width = matrix.shape[1]
    wanted = matrix + _DRIFT_SHARE * hessian.correction(matrix, slice(None), width)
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
    return scheme.granularity != "tensor" and not scheme.format.is_float


def _round_rows(weights: np.ndarray, number: BlockFormat, hessian: Hessian, method: WeightMethod) -> BlockMatrix:
    if isinstance(number, HalfPrecision):
        return number.round(weights)
    assert isinstance(number, ScaledFormat)
    return method(weights, number, hessian)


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


def _even_parts(count: int) -> list[slice]:
    """An even number of equal parts, so that two cores finish together."""
    part_count = 2 * math.ceil(count / (2 * _ROWS_AT_ONCE))
    size = math.ceil(count / part_count)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
