"""Error-feedback rounding: each column of a weight makes up for the errors of those rounded before it.

It lowers the error of the layer's output, tr((W - Q) H (W - Q)'), where H = X'X holds the second moments of the input.
With H = L D L' and L unit lower triangular, columns are rounded from the last to the first:

    q_k = round(w_k + sum over j > k of L_jk (w_j - q_j))

This is GPTQ (Frantar et al. 2022) in the LDLQ form of QuIP (Chee et al. 2023), which needs no inverse. The columns
are sorted so that the busiest is rounded first, while most others are still free to make up for it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibrant.core.algorithms.pairing import PAIR_LIMIT
from calibrant.core.numerics import Grid
from calibrant.core.stats.kernels import kernel

# Columns rounded one by one between two matrix products. More mean fewer, larger products, but a longer scalar loop.
_SPAN = 64
# From a sample of rows, only this many neighbouring columns make up for each other. More would overfit 1,024 rows.
_SAMPLE_COLUMNS = 384
_PANEL = _SAMPLE_COLUMNS  # columns factored in one call of LAPACK
_GPTQ_DAMPING = 0.01
_SAMPLE_DAMPING = 0.25  # for each column per row; more is safer on new data, and closer to nearest rounding


@dataclass(frozen=True)
class MomentFactor:
    """The second moments of some columns as L D L', for each group of a convolution."""

    columns: np.ndarray  # their numbers, the last to be rounded first; L and D are in this order
    lower: np.ndarray  # (groups, columns, columns)
    diagonal: np.ndarray  # (groups, columns)

    @classmethod
    def of(cls, moments: np.ndarray, first_column: int = 0) -> MomentFactor:
        """Factor moments of shape (groups, columns, columns)."""
        order = np.argsort(np.einsum("gii->i", moments), kind="stable")
        return cls.of_sorted(moments.take(order, 1).take(order, 2), order + first_column)

    @classmethod
    def of_sorted(cls, moments: np.ndarray, columns: np.ndarray) -> MomentFactor:
        """Factor the moments of these columns, in this order. The array is overwritten."""
        _cholesky_in_place(moments)
        roots = np.einsum("gii->gi", moments).copy()
        moments /= roots[:, None, :]
        return cls(columns, moments.astype(np.float32, copy=False), roots**2)

    def with_feedback(self, errors: np.ndarray, start: int, stop: int) -> np.ndarray:
        """The columns from `start` to `stop`, with their shares of the errors of all later ones.

        `errors` has the shape (groups, columns, outputs). Up to `stop` it still holds the weights.
        """
        return errors[:, start:stop] + self.lower[:, stop:, start:stop].transpose(0, 2, 1) @ errors[:, stop:]

    def divide(self, matrix: np.ndarray) -> np.ndarray:
        """The matrix times the inverse of the first group's moments. NumPy has no solver for triangular systems."""
        lower = self.lower[0]
        result = matrix.take(self.columns, 1)
        for span, inverse in self._inverses_along_diagonal:
            before = slice(span.start)
            result[:, span] = (result[:, span] - result[:, before] @ lower[span, before].T) @ inverse.T
        result /= self.diagonal[0]
        for span, inverse in reversed(self._inverses_along_diagonal):
            after = slice(span.stop, None)
            result[:, span] = (result[:, span] - result[:, after] @ lower[after, span]) @ inverse
        return result.take(np.argsort(self.columns), 1)

    @cached_property
    def _inverses_along_diagonal(self) -> list[tuple[slice, np.ndarray]]:
        spans = [slice(start, start + _SPAN) for start in range(0, len(self.columns), _SPAN)]
        return [(span, np.linalg.inv(self.lower[0, span, span])) for span in spans]


def _cholesky_in_place(moments: np.ndarray) -> None:
    """One panel of columns at a time. NumPy's own makes two copies in float64: 3.3 GB for 14,336 columns."""
    for start in range(0, moments.shape[1], _PANEL):
        stop = start + _PANEL
        panel = moments[:, start:, start:stop]
        panel -= moments[:, start:, :start] @ moments[:, start:stop, :start].transpose(0, 2, 1)
        corner = np.linalg.cholesky(panel[:, :_PANEL])
        panel[:, :_PANEL] = corner
        if stop < moments.shape[1]:
            panel[:, _PANEL:] = panel[:, _PANEL:] @ np.linalg.inv(corner).transpose(0, 2, 1)
            moments[:, start:stop, stop:] = 0


def factors_of_sample(rows: np.ndarray, groups: int = 1, noise: np.ndarray | None = None) -> list[MomentFactor]:
    """The second moments that a small sample supports: those of neighbouring columns only, damped.

    `noise` is, for each column, the standard deviation of an input that is correlated with no other.
    """
    by_group = rows.reshape(len(rows), groups, -1).transpose(1, 0, 2)
    width = by_group.shape[2]
    part_width = math.ceil(width / math.ceil(width / _SAMPLE_COLUMNS))
    factors = []
    for start in range(0, width, part_width):
        part = by_group[:, :, start : start + part_width]
        peak = max(part.max(), -part.min(), 1e-30)
        part = np.divide(part, peak, order="C")  # so that no square overflows
        gram = part.transpose(0, 2, 1) @ part
        if noise is not None:
            diagonal = np.einsum("gii->gi", gram)
            diagonal += len(rows) * (noise.reshape(groups, -1)[:, start : start + part_width] / peak) ** 2
        factors.append(MomentFactor.of(damped(gram, len(rows)), start))
    return factors


def damped(gram: np.ndarray, count: int) -> np.ndarray:
    """Damp the Gram matrix of `count` rows, so that error feedback does not overfit them.

    Each diagonal entry grows by a share proportional to width / count, plus GPTQ's 1% of a typical entry. The median
    stands for typical, since a few outlier channels would dominate the mean. The rest keeps it positive definite.
    """
    width = gram.shape[-1]
    moments = np.array(gram, np.float64)
    diagonal = np.einsum("...ii->...i", moments)
    typical = np.median(diagonal, axis=-1, keepdims=True) + 1e-6 * diagonal.mean(axis=-1, keepdims=True) + 1e-30
    diagonal += (diagonal * _SAMPLE_DAMPING * width / max(count, 1)) + _GPTQ_DAMPING * typical + 1e-5 * diagonal
    return moments


def round_with_feedback(
    matrix: np.ndarray, grid: Grid, factors: list[MomentFactor], partner: np.ndarray | None = None
) -> np.ndarray:
    """Integer codes on `grid` that keep the layer's output, rather than each weight, close.

    `partner` gives for each column the one whose code it must not overflow a 16-bit sum with; see `pairing`.
    """
    outputs, width = matrix.shape
    groups = len(factors[0].lower)

    def by_column(array: np.ndarray) -> np.ndarray:
        """As (groups, columns, outputs of a group), so that the kernel's inner loops are contiguous."""
        return np.ascontiguousarray(array.reshape(groups, outputs // groups, -1).transpose(0, 2, 1), np.float32)

    if grid.scheme.granularity == "block":
        scale = by_column(grid.scale)
        zero_point = by_column(grid.zero_point)
        block_of_column = np.arange(width) // grid.scheme.block_size
    else:
        scale = by_column(np.broadcast_to(grid.scale, outputs))
        zero_point = by_column(np.broadcast_to(grid.zero_point, outputs))
        block_of_column = np.zeros(width, np.int64)
    if partner is None:
        partner = np.full(width, -1)
    lowest, highest = grid.scheme.bounds

    weights = by_column(matrix)
    codes = np.zeros_like(weights)
    for factor in factors:
        errors = weights.take(factor.columns, 1)  # each column holds its weights until it is rounded
        for stop in range(len(factor.columns), 0, -_SPAN):
            start = max(stop - _SPAN, 0)
            _round_span(
                factor.with_feedback(errors, start, stop),
                start,
                factor.columns,
                factor.lower,
                scale,
                zero_point,
                block_of_column,
                partner,
                lowest,
                highest,
                codes,
                errors,
            )
    return codes.astype(grid.scheme.format.storage).transpose(0, 2, 1).reshape(outputs, width)


@kernel
def _round_span(
    wanted: np.ndarray,
    start: int,
    columns: np.ndarray,
    lower: np.ndarray,
    scale: np.ndarray,
    zero_point: np.ndarray,
    block_of_column: np.ndarray,
    partner: np.ndarray,
    lowest: int,
    highest: int,
    codes: np.ndarray,
    errors: np.ndarray,
) -> None:
    """Round the span's columns from the last to the first, into `codes` and `errors`."""
    groups, count, outputs = wanted.shape
    low = np.float32(lowest)
    high = np.float32(highest)
    pair_limit = np.float32(PAIR_LIMIT)
    for group in range(groups):
        for k in range(count - 1, -1, -1):
            column = columns[start + k]
            step = scale[group, block_of_column[column]]
            offset = zero_point[group, block_of_column[column]]
            values = wanted[group, k]
            code = codes[group, column]
            error = errors[group, start + k]
            for o in range(outputs):
                code[o] = min(max(np.rint(values[o] / step[o]) + offset[o], low), high)
            if partner[column] >= 0:
                other = codes[group, partner[column]]
                for o in range(outputs):
                    code[o] = min(max(code[o], -pair_limit - other[o]), pair_limit - other[o])
            for o in range(outputs):
                error[o] -= (code[o] - offset[o]) * step[o]
            for j in range(k):
                share = lower[group, start + k, start + j]
                later = wanted[group, j]
                for o in range(outputs):
                    later[o] += share * error[o]
