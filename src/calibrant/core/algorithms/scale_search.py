"""The search for one block's scale and offset, in every row of a weight at once.

Each candidate is first rounded to what the format stores. The block is then rounded with it, error feedback included,
and the candidate is charged

    sum over the block's columns k of importance_k * (wanted_k + feedback_k - q_k) ** 2

which is exactly what the block adds to the error of the layer's output (see `gptq`). The cheapest is refitted to its
own codes by least squares, and tried once more. A scale chosen beforehand would suit weights that have since moved.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from calibrant.core.algorithms.gptq import Span, round_with_each
from calibrant.core.numerics.arrays import Array, beside, contiguous, library_of, zeros_beside
from calibrant.core.numerics.blocks import ScaledFormat, Scales

# By how many levels the range of a candidate falls short of the block's. Each costs one rounding of the whole matrix;
# on SmolLM2-135M, four times as many lower the error by 1%. The first clips nothing, and wins ties.
_CLIPPED_LEVELS = (0.0, -1.0, -0.5, 0.5, 1.0, 1.6, 2.3, 3.2)
# Above 4 bits, a spare level costs little and a clipped weight much.
_CLIPPED_LEVELS_ABOVE_4_BITS = (0.0, -2.4, -1.8, -1.2, -0.6, 0.5, 1.0, 1.6)
# With an offset, each end of the range is searched, in all pairs.
_CLIPPED_LEVELS_AT_EACH_END = (0.0, -0.6, 0.6, 1.5)


class RoundedSpan(NamedTuple):
    """A span rounded with one scale for each row."""

    scales: Scales  # (rows,)
    levels: Array  # (columns, rows)
    cost: Array  # (rows,)

    def values(self) -> Array:
        """What the weights have become, of shape (columns, rows)."""
        return self.levels * self.scales.scale + self.scales.offset


def spanning_scales(number: ScaledFormat, low: Array, high: Array) -> Scales:
    """The positive scales, and the offsets, with which the levels just reach from `low` <= 0 to `high` >= 0."""
    lowest = number.levels[0]
    highest = number.levels[-1]
    if number.has_offset:
        scale = (high - low) / (highest - lowest)
        return Scales(scale, low - scale * lowest)
    library = library_of(low)
    return Scales(library.maximum(low / lowest, high / highest), library.zeros_like(low))


def extremes(values: Array, axis: int) -> tuple[Array, Array]:
    """The least and the greatest along an axis, with zero among the values."""
    library = library_of(values)
    return library.amin(values, axis=axis).clip(max=0), library.amax(values, axis=axis).clip(min=0)


def best_rounding(number: ScaledFormat, span: Span, units: Scales) -> RoundedSpan:
    """Round a span that is one block, with the scale that costs each row least."""
    library = library_of(span.weights)
    candidates = number.storable(_candidates(number, span.wanted), units)
    _, costs = round_with_each(span, candidates, number)
    best = contiguous(costs.T).argmin(axis=1)  # PyTorch is slow along the first axis
    rows = library.arange(len(best), device=best.device)
    searched = round_span(number, span, Scales(candidates.scale[best, rows], candidates.offset[best, rows]))

    refitted = round_span(number, span, number.storable(_least_squares(number, span, searched), units))
    is_better = refitted.cost < searched.cost
    levels = library.where(is_better, refitted.levels, searched.levels)
    cost = library.where(is_better, refitted.cost, searched.cost)
    return RoundedSpan(_either(is_better, refitted.scales, searched.scales), levels, cost)


def round_span(number: ScaledFormat, span: Span, scales: Scales) -> RoundedSpan:
    """Round a span with a given scale for each row."""
    levels, costs = round_with_each(span, Scales(scales.scale[None], scales.offset[None]), number)
    return RoundedSpan(scales, levels, costs[0])


def _candidates(number: ScaledFormat, values: Array) -> Scales:
    """Scales of shape (candidates, rows)."""
    low, high = extremes(values, axis=0)
    count = len(number.levels)
    if number.has_offset:
        shares = count / (count + np.array(_CLIPPED_LEVELS_AT_EACH_END, np.float32))
        low_shares, high_shares = (beside(values, each.reshape(-1, 1)) for each in np.meshgrid(shares, shares))
        return spanning_scales(number, low * low_shares, high * high_shares)

    clipped = _CLIPPED_LEVELS if count <= 16 else _CLIPPED_LEVELS_ABOVE_4_BITS
    tried = number.scale_shares or count / (count + np.array(clipped, np.float32))
    shares = beside(values, np.array(tried, np.float32)[:, None])
    scale = spanning_scales(number, low, high).scale * shares
    if number.signed_scale:
        mirrored = -spanning_scales(number, -high, -low).scale * shares
        scale = library_of(values).vstack([scale, mirrored])
    return Scales(scale, library_of(values).zeros_like(scale))


def _least_squares(number: ScaledFormat, span: Span, rounding: RoundedSpan) -> Scales:
    """The scale and offset that cost least if the codes stay as they are. Where none does, the rounding's own."""
    library = library_of(span.weights)
    target = span.wanted
    levels = rounding.levels
    ones = zeros_beside(levels, len(levels), 1) + 1
    if span.lower is not None:
        # The cost is a weighted sum of squares of L'(w - q) plus the feedback from outside.
        target = span.wanted - span.weights + span.lower.T @ span.weights
        levels = span.lower.T @ levels
        ones = span.lower.T @ ones

    def share_of(direction: Array, values: Array) -> Array:
        """The multiple of a direction that is nearest to the values, in each row."""
        weighted = span.importance * direction
        return (weighted * values).sum(axis=0) / (weighted * direction).sum(axis=0)

    with np.errstate(all="ignore"):
        mean_level = mean_target = library.zeros_like(rounding.cost)
        if number.has_offset:
            mean_level = share_of(ones, levels)
            mean_target = share_of(ones, target)
            levels = levels - ones * mean_level
        scale = share_of(levels, target)
        offset = mean_target - scale * mean_level
    return _either(library.isfinite(scale) & library.isfinite(offset), Scales(scale, offset), rounding.scales)


def _either(condition: Array, first: Scales, second: Scales) -> Scales:
    where = library_of(condition).where
    return Scales(where(condition, first.scale, second.scale), where(condition, first.offset, second.offset))
