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
    levels: np.ndarray  # (columns, rows)
    cost: np.ndarray  # (rows,)

    def values(self) -> np.ndarray:
        """What the weights have become, of shape (columns, rows)."""
        return self.levels * self.scales.scale + self.scales.offset


def spanning_scales(number: ScaledFormat, low: np.ndarray, high: np.ndarray) -> Scales:
    """The positive scales, and the offsets, with which the levels just reach from `low` <= 0 to `high` >= 0."""
    lowest = number.levels[0]
    highest = number.levels[-1]
    if number.has_offset:
        scale = (high - low) / (highest - lowest)
        return Scales(scale, low - scale * lowest)
    return Scales(np.maximum(low / lowest, high / highest), np.zeros_like(low))


def best_rounding(number: ScaledFormat, span: Span, units: Scales) -> RoundedSpan:
    """Round a span that is one block, with the scale that costs each row least."""
    candidates = number.storable(_candidates(number, span.wanted), units)
    _, costs = round_with_each(span, candidates, number.levels)
    best = costs.argmin(axis=0)
    rows = np.arange(len(best))
    searched = round_span(number, span, Scales(candidates.scale[best, rows], candidates.offset[best, rows]))

    refitted = round_span(number, span, number.storable(_least_squares(number, span, searched), units))
    is_better = refitted.cost < searched.cost
    scales = Scales(*np.where(is_better, refitted.scales, searched.scales))
    levels = np.where(is_better, refitted.levels, searched.levels)
    return RoundedSpan(scales, levels, np.where(is_better, refitted.cost, searched.cost))


def round_span(number: ScaledFormat, span: Span, scales: Scales) -> RoundedSpan:
    """Round a span with a given scale for each row."""
    levels, costs = round_with_each(span, Scales(scales.scale[None], scales.offset[None]), number.levels)
    return RoundedSpan(scales, levels, costs[0])


def _candidates(number: ScaledFormat, values: np.ndarray) -> Scales:
    """Scales of shape (candidates, rows)."""
    low = values.min(axis=0, initial=0)
    high = values.max(axis=0, initial=0)
    count = len(number.levels)
    if number.has_offset:
        shares = count / (count + np.array(_CLIPPED_LEVELS_AT_EACH_END, np.float32))
        low_shares, high_shares = np.meshgrid(shares, shares)
        return spanning_scales(number, low * low_shares.reshape(-1, 1), high * high_shares.reshape(-1, 1))

    clipped = _CLIPPED_LEVELS if count <= 16 else _CLIPPED_LEVELS_ABOVE_4_BITS
    shares = count / (count + np.array(clipped, np.float32)[:, None])
    scale = spanning_scales(number, low, high).scale * shares
    if number.signed_scale:
        mirrored = -spanning_scales(number, -high, -low).scale * shares
        scale = np.vstack([scale, mirrored])
    return Scales(scale, np.zeros_like(scale))


def _least_squares(number: ScaledFormat, span: Span, rounding: RoundedSpan) -> Scales:
    """The scale and offset that cost least if the codes stay as they are. Where none does, the rounding's own."""
    target = span.wanted
    levels = rounding.levels
    ones = np.ones(len(levels), np.float32)
    if len(span.lower):
        # The cost is a weighted sum of squares of L'(w - q) plus the feedback from outside.
        target = span.wanted - span.weights + span.lower.T @ span.weights
        levels = span.lower.T @ levels
        ones = span.lower.T @ ones

    with np.errstate(all="ignore"):
        mean_level = mean_target = np.zeros_like(rounding.cost)
        if number.has_offset:
            weighted_ones = span.importance * ones / (span.importance @ ones**2)
            mean_level = weighted_ones @ levels
            mean_target = weighted_ones @ target
            levels = levels - np.outer(ones, mean_level)
        scale = (span.importance @ (levels * target)) / (span.importance @ levels**2)
        offset = mean_target - scale * mean_level
    return Scales(*np.where(np.isfinite(scale) & np.isfinite(offset), (scale, offset), rounding.scales))
