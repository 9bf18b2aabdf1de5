"""Error-feedback rounding (GPTQ, in its LDLQ form): each column makes up for the errors of those before it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from calibrant.algorithms.pairing import PAIR_LIMIT
from calibrant.numerics import Grid
from calibrant.stats.kernels import kernel

_SPAN = 64  # columns rounded one by one between two matrix products
_SAMPLE_BLOCK = 384
_DAMPING = 0.01


@dataclass(frozen=True)
class MomentFactor:
    """Columns, quietest first, and their inputs' second moments as L D L', for each group of a convolution."""

    columns: np.ndarray
    lower: np.ndarray
    diagonal: np.ndarray

    @classmethod
    def of(cls, moments: np.ndarray, first_column: int = 0) -> MomentFactor:
        order = np.argsort(np.einsum("gii->i", moments), kind="stable")
        factor = np.linalg.cholesky(moments.take(order, 1).take(order, 2))
        roots = np.einsum("gii->gi", factor)
        return cls(order + first_column, (factor / roots[:, None, :]).astype(np.float32), roots**2)

    def inverse_root(self) -> np.ndarray:
        """The R for which R'R is the inverse of the first group's moments, in their own order."""
        root = _inverse_of_lower(self.lower[0]).take(np.argsort(self.columns), 1)
        root /= np.sqrt(self.diagonal[0, :, None]).astype(np.float32)
        return root


def _inverse_of_lower(lower: np.ndarray) -> np.ndarray:
    """By halves, in float32: NumPy's own inverse ignores the zeros, works in float64, and takes ten times as long."""
    if len(lower) <= _SPAN:
        return np.linalg.inv(lower)
    half, inverse = len(lower) // 2, np.zeros_like(lower)
    inverse[:half, :half] = first = _inverse_of_lower(lower[:half, :half])
    inverse[half:, half:] = second = _inverse_of_lower(lower[half:, half:])
    inverse[half:, :half] = -second @ lower[half:, :half] @ first
    return inverse


def factors_of_sample(rows: np.ndarray, groups: int = 1) -> list[MomentFactor]:
    """Second moments that a small sample supports: those of nearby columns only, shrunk towards their diagonal."""
    samples = rows.reshape(len(rows), groups, -1).transpose(1, 0, 2)
    width = samples.shape[2]
    size = -(-width // -(-width // _SAMPLE_BLOCK))
    blocks = []
    for start in range(0, width, size):
        part = samples[:, :, start : start + size]
        part = np.divide(part, max(part.max(), -part.min(), 1e-30), order="C")
        blocks.append(MomentFactor.of(regularized(part.transpose(0, 2, 1) @ part, len(rows)), start))
    return blocks


def regularized(gram: np.ndarray, count: int) -> np.ndarray:
    """X'X with the doubt that `count` rows leave added to its diagonal."""
    width = gram.shape[-1]
    moments = np.array(gram, np.float64)
    diagonal = np.einsum("...ii->...i", moments)
    typical = np.median(diagonal, axis=-1, keepdims=True) + 1e-6 * diagonal.mean(axis=-1, keepdims=True) + 1e-30
    diagonal += (diagonal * 0.25 * width / max(count, 1)) + _DAMPING * typical + 1e-5 * diagonal
    return moments


def round_with_feedback(
    matrix: np.ndarray, grid: Grid, blocks: list[MomentFactor], partner: np.ndarray | None = None
) -> np.ndarray:
    """Codes on `grid` that keep the layer's output, rather than each weight, close. Busy columns go first."""
    outputs, width = matrix.shape
    groups = len(blocks[0].lower)

    def by_column(array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array.reshape(groups, outputs // groups, -1).transpose(0, 2, 1), np.float32)

    blocked = grid.scheme.granularity == "block"
    scale, zero = (
        by_column(part if blocked else np.broadcast_to(part, outputs)) for part in (grid.scale, grid.zero_point)
    )
    scale_of = np.arange(width) // (grid.scheme.block_size if blocked else width)
    partner = np.full(width, -1) if partner is None else partner
    weights = by_column(matrix)
    codes = np.zeros_like(weights)
    for block in blocks:
        columns, feedback = block.columns, block.lower
        errors = weights.take(columns, 1)  # holds the weights until each column is rounded
        for stop in range(len(columns), 0, -_SPAN):
            start = max(stop - _SPAN, 0)
            wanted = errors[:, start:stop] + feedback[:, stop:, start:stop].transpose(0, 2, 1) @ errors[:, stop:]
            _round_span(
                wanted, start, columns, feedback, scale, zero, scale_of, partner, *grid.scheme.bounds, codes, errors
            )
    return codes.astype(grid.scheme.format.storage).transpose(0, 2, 1).reshape(outputs, width)


@kernel
def _round_span(
    wanted: np.ndarray,
    start: int,
    columns: np.ndarray,
    feedback: np.ndarray,
    scale: np.ndarray,
    zero: np.ndarray,
    scale_of: np.ndarray,
    partner: np.ndarray,
    lowest: int,
    highest: int,
    codes: np.ndarray,
    errors: np.ndarray,
) -> None:
    groups, count, outputs = wanted.shape
    low, high, limit = np.float32(lowest), np.float32(highest), np.float32(PAIR_LIMIT)
    for group in range(groups):
        for k in range(count - 1, -1, -1):
            column = columns[start + k]
            step, offset = scale[group, scale_of[column]], zero[group, scale_of[column]]
            target, code, error = wanted[group, k], codes[group, column], errors[group, start + k]
            for o in range(outputs):
                code[o] = min(max(np.rint(target[o] / step[o]) + offset[o], low), high)
            if partner[column] >= 0:
                other = codes[group, partner[column]]
                for o in range(outputs):
                    code[o] = min(max(code[o], -limit - other[o]), limit - other[o])
            for o in range(outputs):
                error[o] -= (code[o] - offset[o]) * step[o]
            for j in range(k):
                share, later = feedback[group, start + k, start + j], wanted[group, j]
                for o in range(outputs):
                    later[o] += share * error[o]
