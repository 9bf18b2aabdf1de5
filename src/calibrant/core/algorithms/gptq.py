"""Error-feedback rounding: each column of a weight makes up for the errors of those rounded before it.

It lowers the error of the layer's output, tr((W - Q) H (W - Q)'), where H = X'X is the Hessian of the input X.
With H = L D L' and L unit lower triangular, columns are rounded from the last to the first:

    q_k = round(w_k + sum over j > k of L_jk (w_j - q_j))

This is GPTQ (Frantar et al. 2022) in the LDLQ form of QuIP (Chee et al. 2023), which needs no inverse. The columns
are sorted so that the busiest is rounded first, while most others are still free to make up for it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from calibrant.core.algorithms.damping import LIGHT
from calibrant.core.algorithms.factor import HessianFactor
from calibrant.core.algorithms.pairing import PAIR_LIMIT
from calibrant.core.numerics import Grid
from calibrant.core.numerics.arrays import Array, beside, is_on_cpu, library_of, to_numpy, zeros_beside
from calibrant.core.numerics.blocks import ScaledFormat, Scales
from calibrant.core.numerics.formats import float_levels
from calibrant.core.stats.compiling import kernel
from calibrant.support.parallel import even_slices

# Columns rounded one by one between two matrix products. More mean fewer, larger products, but a longer scalar loop.
_SPAN = 64
# From a sample of rows, only this many neighbouring columns make up for each other. More would overfit 1,024 rows.
_SAMPLE_COLUMNS = 384
_ROWS_IN_CACHE = 1024  # of a span, for one call of the kernel

NO_PARTNER = -1
_NO_FEEDBACK = np.zeros((0, 0), np.float32)


class Span(NamedTuple):
    """Some columns of a weight, to be rounded from the last to the first. All arrays are float32."""

    weights: Array  # (columns, rows)
    wanted: Array  # the weights plus the feedback from columns outside the span
    importance: Array  # (columns, rows), or (columns, 1) if all rows have the same
    lower: Array | None = None  # (columns, columns): the share of each column's error that each earlier one takes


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
    matrix: np.ndarray,
    grid: Grid,
    factors: list[HessianFactor],
    partner: np.ndarray | None = None,
    keeps_zeros: bool = False,
) -> np.ndarray:
    """Codes on `grid` that keep the layer's output, rather than each weight, close.

    `partner` gives for each column the one whose code it must not overflow a 16-bit sum with; see `pairing`.
    `keeps_zeros` is for a pruned matrix on a symmetric grid: its zeros then take no part in the feedback.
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
    if keeps_zeros:  # each weight gets a scale of its own, and one of 0 gives the code 0
        scale = np.ascontiguousarray(scale[:, block_of_column] * by_column(matrix != 0))
        zero_point = np.zeros_like(scale)
        block_of_column = np.arange(width)
    if partner is None:
        partner = np.full(width, NO_PARTNER)
    lowest, highest = grid.scheme.bounds
    number = grid.scheme.format
    table = float_levels(number.element_type) if number.is_float else np.arange(lowest, highest + 1, dtype=np.float32)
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
                errors[:, start:stop] + factor.feedback(errors, slice(start, stop), slice(stop, None)),
                np.ascontiguousarray(factor.lower[:, start:stop, start:stop]),
                scale,
                offset,
                table,
                np.stack([columns, block_of_column[columns], partner[columns]]),
                codes,
            )
    return codes.astype(grid.scheme.format.storage).transpose(0, 2, 1).reshape(outputs, width)


def round_with_each(span: Span, candidates: Scales, number: ScaledFormat) -> tuple[Array, Array]:
    """Round a span with each of several scales for its rows. Gives the last one's levels, and the cost of each."""
    loop = _round_compiled if is_on_cpu(span.weights) else _round_column_by_column
    return loop(span, candidates, number)


def _round_column_by_column(span: Span, candidates: Scales, number: ScaledFormat) -> tuple[Array, Array]:
    """The innermost loop for any device, on all rows and candidates at once."""
    library = library_of(span.weights)
    columns, rows = span.weights.shape
    scale, offset = candidates
    divisor = library.where(scale == 0, math.inf, scale)
    table = beside(scale, np.array(number.levels, np.float32))
    midpoints = (table[:-1] + table[1:]) / 2
    levels = zeros_beside(scale, columns, rows)
    costs = library.zeros_like(scale)
    errors = None if span.lower is None else zeros_beside(scale, columns, len(scale) * rows)
    for k in reversed(range(columns)):
        value = span.wanted[k]
        if span.lower is not None and errors is not None:
            value = value + (span.lower[k + 1 :, k] @ errors[k + 1 :]).reshape(scale.shape)
        steps = (value - offset) / divisor
        if number.is_evenly_spaced:
            level = steps.round().clip(number.levels[0], number.levels[-1])
        else:
            level = table[library.searchsorted(midpoints, steps)]
        rounded = level * scale + offset
        if errors is not None:
            errors[k] = (span.weights[k] - rounded).reshape(-1)
        costs += span.importance[k] * (value - rounded) ** 2
        levels[k] = level[-1]
    return levels, costs


def _round_compiled(span: Span, candidates: Scales, number: ScaledFormat) -> tuple[Array, Array]:
    """The same loop as a kernel for the CPU."""
    columns, rows = span.weights.shape
    table = np.array(number.levels, np.float32)
    places = np.stack([np.arange(columns), np.zeros(columns, np.int64), np.full(columns, NO_PARTNER)])
    lower = _NO_FEEDBACK if span.lower is None else np.ascontiguousarray(to_numpy(span.lower))
    by_row = [to_numpy(array) for array in (span.weights, span.wanted, span.importance, *candidates)]
    levels = np.empty((columns, rows), np.float32)
    costs = np.empty(candidates.scale.shape, np.float32)
    for tile in even_slices(rows, _ROWS_IN_CACHE):
        weights, wanted, importance, scales, offsets = (
            np.ascontiguousarray(array if array.shape[1] == 1 else array[:, tile]) for array in by_row
        )
        tile_levels = np.empty_like(weights)
        tile_costs = np.zeros_like(scales)
        _round_candidates(weights, wanted, importance, lower, scales, offsets, table, places, tile_levels, tile_costs)
        levels[:, tile] = tile_levels
        costs[:, tile] = tile_costs
    return beside(span.weights, levels), beside(span.weights, costs)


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
            if importance.shape[1] == 1:
                shared = importance[k, 0]
                for r in range(len(cost)):
                    cost[r] += shared * misses[k, r] * misses[k, r]
            else:
                for r in range(len(cost)):
                    cost[r] += importance[k, r] * misses[k, r] * misses[k, r]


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
