"""Error-feedback rounding: each column of a weight makes up for the errors of those rounded before it.

It lowers the error of the layer's output, tr((W - Q) H (W - Q)'), where H = X'X is the Hessian of the input X.
With H = L D L' and L unit lower triangular, columns are rounded from the last to the first:

    q_k = round(w_k + sum over j > k of L_jk (w_j - q_j))

This is GPTQ (Frantar et al. 2022) in the LDLQ form of QuIP (Chee et al. 2023), which needs no inverse. The columns
are sorted so that the busiest is rounded first, while most others are still free to make up for it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from calibrant.core.algorithms.damping import LIGHT
from calibrant.core.algorithms.pairing import PAIR_LIMIT
from calibrant.core.numerics import Grid
from calibrant.core.numerics.blocks import Scales
from calibrant.core.stats.compiling import kernel

# Columns rounded one by one between two matrix products. More mean fewer, larger products, but a longer scalar loop.
_SPAN = 64
# From a sample of rows, only this many neighbouring columns make up for each other. More would overfit 1,024 rows.
_SAMPLE_COLUMNS = 384
_PANEL = _SAMPLE_COLUMNS  # columns factored in one call of LAPACK


NO_PARTNER = -1
NO_FEEDBACK = np.zeros((0, 0), np.float32)


class Span(NamedTuple):
    """Some columns of a weight, to be rounded from the last to the first. All arrays are float32 and contiguous."""

    weights: np.ndarray  # (columns, rows)
    wanted: np.ndarray  # the weights plus the feedback from columns outside the span
    importance: np.ndarray  # (columns,)
    lower: np.ndarray = NO_FEEDBACK  # (columns, columns): the share of each column's error that each earlier one takes


@dataclass(frozen=True)
class HessianFactor:
    """The Hessian of some columns as L D L', for each group of a convolution."""

    columns: np.ndarray  # their numbers, the last to be rounded first; L and D are in this order
    lower: np.ndarray  # (groups, columns, columns)
    diagonal: np.ndarray  # (groups, columns)

    @classmethod
    def of(cls, hessian: np.ndarray, first_column: int = 0) -> HessianFactor:
        """Factor a Hessian of shape (groups, columns, columns)."""
        order = np.argsort(np.einsum("gii->i", hessian), kind="stable")
        return cls.of_sorted(hessian.take(order, 1).take(order, 2), order + first_column)

    @classmethod
    def of_sorted(cls, hessian: np.ndarray, columns: np.ndarray) -> HessianFactor:
        """Factor the Hessian of these columns, in this order. The array is overwritten."""
        _cholesky_in_place(hessian)
        roots = np.einsum("gii->gi", hessian).copy()
        hessian /= roots[:, None, :]
        return cls(columns, hessian.astype(np.float32, copy=False), roots**2)

    def with_feedback(self, errors: np.ndarray, start: int, stop: int) -> np.ndarray:
        """The columns from `start` to `stop`, with their shares of the errors of all later ones.

        `errors` has the shape (groups, columns, outputs). Up to `stop` it still holds the weights.
        """
        return errors[:, start:stop] + self.lower[:, stop:, start:stop].transpose(0, 2, 1) @ errors[:, stop:]

    def divide(self, matrix: np.ndarray) -> np.ndarray:
        """The matrix times the inverse of the first group's Hessian. NumPy has no solver for triangular systems."""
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


def _cholesky_in_place(hessian: np.ndarray) -> None:
    """One panel of columns at a time. NumPy's own makes two copies in float64: 3.3 GB for 14,336 columns."""
    for start in range(0, hessian.shape[1], _PANEL):
        stop = start + _PANEL
        panel = hessian[:, start:, start:stop]
        panel -= hessian[:, start:, :start] @ hessian[:, start:stop, :start].transpose(0, 2, 1)
        corner = np.linalg.cholesky(panel[:, :_PANEL])
        panel[:, :_PANEL] = corner
        if stop < hessian.shape[1]:
            panel[:, _PANEL:] = panel[:, _PANEL:] @ np.linalg.inv(corner).transpose(0, 2, 1)
            hessian[:, start:stop, stop:] = 0


def factors_of_sample(rows: np.ndarray, groups: int = 1, noise: np.ndarray | None = None) -> list[HessianFactor]:
    """The Hessian that a small sample supports: that of neighbouring columns only, damped.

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
        factors.append(HessianFactor.of(LIGHT.applied_to(gram, len(rows)), start))
    return factors


def round_with_feedback(
    matrix: np.ndarray, grid: Grid, factors: list[HessianFactor], partner: np.ndarray | None = None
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
        partner = np.full(width, NO_PARTNER)
    lowest, highest = grid.scheme.bounds
    table = np.arange(lowest, highest + 1, dtype=np.float32)
    offset = -zero_point * scale

    weights = by_column(matrix)
    codes = np.zeros_like(weights)
    for factor in factors:
        errors = weights.take(factor.columns, 1)  # each column holds its weights until it is rounded
        for stop in range(len(factor.columns), 0, -_SPAN):
            start = max(stop - _SPAN, 0)
            columns = factor.columns[start:stop]
            errors[:, start:stop] = _round_groups(
                np.ascontiguousarray(errors[:, start:stop]),
                factor.with_feedback(errors, start, stop),
                np.ascontiguousarray(factor.lower[:, start:stop, start:stop]),
                scale,
                offset,
                table,
                np.stack([columns, block_of_column[columns], partner[columns]]),
                codes,
            )
    return codes.astype(grid.scheme.format.storage).transpose(0, 2, 1).reshape(outputs, width)


def round_with_each(span: Span, candidates: Scales, table: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Round a span with each of several scales for its rows. Gives the last one's levels, and the cost of each."""
    count = len(span.weights)
    places = np.stack([np.arange(count), np.zeros(count, np.int64), np.full(count, NO_PARTNER)])
    levels = np.empty_like(span.wanted)
    costs = np.zeros_like(candidates.scale)
    _round_candidates(*span, *candidates, np.array(table, np.float32), places, levels, costs)
    return levels, costs


@kernel
def _round_groups(
    weights: np.ndarray,
    wanted: np.ndarray,
    lower: np.ndarray,
    scale: np.ndarray,
    offset: np.ndarray,
    table: np.ndarray,
    places: np.ndarray,
    levels: np.ndarray,
) -> np.ndarray:
    """One span in each group of a convolution, which may have thousands. Gives the errors."""
    errors = np.empty_like(weights)
    for g in range(len(weights)):
        _round_span(weights[g], wanted[g], lower[g], scale[g], offset[g], table, places, levels[g], errors[g])
    return errors


@kernel
def _round_candidates(
    weights: np.ndarray,
    wanted: np.ndarray,
    importance: np.ndarray,
    lower: np.ndarray,
    scales: np.ndarray,
    offsets: np.ndarray,
    table: np.ndarray,
    places: np.ndarray,
    levels: np.ndarray,
    costs: np.ndarray,
) -> None:
    errors = np.empty_like(weights)
    for c in range(len(scales)):
        misses = _round_span(
            weights, wanted, lower, scales[c : c + 1], offsets[c : c + 1], table, places, levels, errors
        )
        cost = costs[c]
        for k in range(len(weights) - 1, -1, -1):
            weight = importance[k]
            for r in range(len(cost)):
                cost[r] += weight * misses[k, r] * misses[k, r]


@kernel
def _round_span(
    weights: np.ndarray,
    wanted: np.ndarray,
    lower: np.ndarray,
    scales: np.ndarray,
    offsets: np.ndarray,
    table: np.ndarray,
    places: np.ndarray,
    levels: np.ndarray,
    errors: np.ndarray,
) -> np.ndarray:
    """Round a span's columns from the last to the first, each to `scale * level + offset` for a level in `table`.

    The three rows of `places` give each column's row in `levels`, its row in `scales` and `offsets`, and its partner's
    row in `levels`. `errors` gets w - q. Returns how far each q is from its weight with the feedback.
    """
    columns, rows = weights.shape
    lowest = table[0]
    highest = table[-1]
    is_even = highest - lowest + 1 == len(table)
    pair_limit = np.float32(PAIR_LIMIT)
    misses = np.empty((columns, rows), np.float32)
    steps = np.empty(rows, np.float32)
    for k in range(columns - 1, -1, -1):
        value = misses[k]
        for r in range(rows):
            value[r] = wanted[k, r]
        # Four columns at a time, since the loop is bound by its loads and stores.
        j = k + 1
        while j + 4 <= len(lower):
            a = lower[j, k]
            b = lower[j + 1, k]
            c = lower[j + 2, k]
            d = lower[j + 3, k]
            for r in range(rows):
                value[r] += a * errors[j, r] + b * errors[j + 1, r] + c * errors[j + 2, r] + d * errors[j + 3, r]
            j += 4
        for rest in range(j, len(lower)):
            share = lower[rest, k]
            for r in range(rows):
                value[r] += share * errors[rest, r]

        level = levels[places[0, k]]
        scale = scales[places[1, k]]
        offset = offsets[places[1, k]]
        for r in range(rows):
            steps[r] = (value[r] - offset[r]) / scale[r] if scale[r] != 0 else np.float32(0)
            level[r] = min(max(np.rint(steps[r]), lowest), highest) if is_even else lowest
        if not is_even:
            for i in range(1, len(table)):
                higher = table[i]
                midpoint = (table[i - 1] + higher) / np.float32(2)
                for r in range(rows):
                    level[r] = higher if steps[r] > midpoint else level[r]
        if places[2, k] != NO_PARTNER:
            other = levels[places[2, k]]
            for r in range(rows):
                level[r] = min(max(level[r], -pair_limit - other[r]), pair_limit - other[r])

        for r in range(rows):
            rounded = level[r] * scale[r] + offset[r]
            errors[k, r] = weights[k, r] - rounded
            value[r] -= rounded
    return misses
