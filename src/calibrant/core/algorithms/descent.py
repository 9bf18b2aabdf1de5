"""Coordinate descent on a rounded weight: each code in turn moves to the next level if that lowers the output's error.

Error feedback settles a column before it knows the errors of those that follow. With g = (W - Q) H, changing one weight
by d lowers tr((W - Q) H (W - Q)') by d (2 g_k - d H_kk). As in Behdin et al. 2023, "QuantEase".
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.algorithms.nearest_vectors import nearest_vectors
from calibrant.core.algorithms.weight_method import WeightMethod
from calibrant.core.numerics.arrays import (
    Array,
    beside,
    cast,
    contiguous,
    copied,
    is_on_cpu,
    library_of,
    looked_up,
    product,
    to_numpy,
)
from calibrant.core.numerics.blocks import BlockMatrix, ScaledFormat
from calibrant.core.numerics.codebooks import SIGN_GROUP, CodebookType
from calibrant.core.stats.compiling import kernel
from calibrant.support.parallel import even_slices

# Columns whose g comes from one product. All of them are gone through once: on SmolLM2-135M at 4 bits, that lowers the
# error on held-out text by 3%, and three more passes by only 2%.
_SPAN = 256


@dataclass(frozen=True)
class Descent:
    """A `WeightMethod` that improves the codes of another, and keeps its scales."""

    start: WeightMethod

    def __call__(self, weights: Array, number: ScaledFormat, hessian: Hessian) -> BlockMatrix:
        rounded = self.start(weights, number, hessian)
        return _descended(rounded, weights, number, hessian) if hessian.gram else rounded


def _descended(rounded: BlockMatrix, weights: Array, number: ScaledFormat, hessian: Hessian) -> BlockMatrix:
    width = weights.shape[1]
    errors = weights - rounded.dequantize()
    table = beside(weights, np.array(number.levels, np.float32))
    loop = _descend_compiled if is_on_cpu(weights) else _descend_column_by_column
    if isinstance(number, CodebookType):
        loop = partial(_descend_vector_by_vector, number)
    codes = []
    for span in even_slices(width, _SPAN):
        own_rows = hessian.rows(np.arange(width)[span])
        blocks = beside(weights, np.arange(width)[span] // (number.block_size or width))
        slopes = product(errors, own_rows.T)
        moved, changes = loop(rounded.codes[:, span], slopes, rounded.scale[:, blocks], table, own_rows[:, span])
        errors[:, span] -= changes
        codes.append(moved)
    return replace(rounded, codes=library_of(weights).hstack(codes))


def _descend_vector_by_vector(
    number: CodebookType, codes: Array, slopes: Array, scales: Array, table: Array, hessian: Array
) -> tuple[Array, Array]:
    """As `_descend_column_by_column`. Each eight weights are searched anew, and move if that lowers the error."""
    if library_of(slopes) is not np and is_on_cpu(slopes):  # NumPy starts a small operation much faster
        moved, changes = _descend_vector_by_vector(number, *map(to_numpy, (codes, slopes, scales, table, hessian)))
        return beside(slopes, moved), beside(slopes, changes)
    library = library_of(slopes)
    before = looked_up(table, codes)
    levels = copied(before)
    for start in range(0, codes.shape[1], SIGN_GROUP):
        own = slice(start, start + SIGN_GROUP)
        level, slope, scale = levels[:, own], slopes[:, own], scales[:, own]
        importance = hessian[own, own].diagonal()
        proposed = nearest_vectors(
            number, level + slope / (importance * library.where(scale == 0, 1, scale)), importance
        )
        change = scale * (proposed - level)
        moves = (change * (2 * slope - change @ hessian[own, own])).sum(axis=1, keepdims=True) > 0
        levels[:, own] = library.where(moves, proposed, level)
        slopes -= (change * moves) @ hessian[own]
    return number.codes_of(levels), (levels - before) * scales


def _descend_column_by_column(
    codes: Array, slopes: Array, scales: Array, table: Array, hessian: Array
) -> tuple[Array, Array]:
    """The innermost loop for any device. Gives a span's new codes, and by how much each weight has changed.

    `codes`, `slopes` (g, which is overwritten) and `scales` have the span's shape, and `hessian` is among its columns.
    """
    library = library_of(slopes)
    codes = cast(codes, np.int64)
    changes = library.zeros_like(slopes)
    for k in range(codes.shape[1]):
        code, slope, scale = codes[:, k], slopes[:, k], scales[:, k]
        neighbour = library.where((slope > 0) == (scale > 0), code + 1, code - 1).clip(0, len(table) - 1)
        change = scale * (table[neighbour] - table[code])
        moves = (change != 0) & (abs(change) * hessian[k, k] < 2 * abs(slope))
        changes[:, k] = change * moves
        codes[:, k] = library.where(moves, neighbour, code)
        slopes[:, k + 1 :] -= changes[:, k, None] * hessian[k, k + 1 :]
    return cast(codes, np.uint8), changes


def _descend_compiled(codes: Array, slopes: Array, scales: Array, table: Array, hessian: Array) -> tuple[Array, Array]:
    """The same loop as a kernel for the CPU. Few codes move, so it updates g one change at a time."""
    moved = to_numpy(codes).copy()
    changes = np.zeros(moved.shape, np.float32)
    _descend(moved, *(to_numpy(contiguous(array)) for array in (slopes, scales, table, hessian)), changes)
    return beside(slopes, moved), beside(slopes, changes)


@kernel
def _descend(
    codes: np.ndarray,
    slopes: np.ndarray,
    scales: np.ndarray,
    table: np.ndarray,
    hessian: np.ndarray,
    changes: np.ndarray,
) -> None:
    rows, columns = codes.shape
    for row in range(rows):
        slope = slopes[row]
        for k in range(columns):
            scale = scales[row, k]
            code = int(codes[row, k])
            direction = 1 if (slope[k] > 0) == (scale > 0) else -1
            neighbour = min(max(code + direction, 0), len(table) - 1)
            change = scale * (table[neighbour] - table[code])
            if change != 0 and abs(change) * hessian[k, k] < 2 * abs(slope[k]):
                codes[row, k] = neighbour
                changes[row, k] = change
                shares = hessian[k]
                for j in range(columns):
                    slope[j] -= change * shares[j]
