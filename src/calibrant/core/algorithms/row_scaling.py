"""A scale for each row, found at run time: for inputs whose rows differ too much in size to share one range.

    y = W (x / peak) * peak,    where x / peak lies on one fixed grid

This is per-token quantization (Yao et al. 2022, "ZeroQuant"), in a form that a static integer kernel can run.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from calibrant.core.algorithms.gains import channel_gain, truncated_to_bfloat16
from calibrant.core.algorithms.smoothing import NARROWEST_CHANNEL, SharedTensor

_STRENGTHS = (0.2, 0.35, 0.5, 0.65)  # of the channel gains; rows need less than a static grid does
# How much of the grid to keep for negative values, relative to the peak. After GELU they are small and bounded.
_NEGATIVE_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32)
_TWO_SIDED_COST = 1.2  # taking magnitudes needs one more operator, so it must be this much better


@dataclass(frozen=True)
class RowScaling:
    """Each row of `tensor * gain` is divided by its peak, or by `floor` if that is more. It then lies in [low, 1]."""

    strength: float
    gain: np.ndarray
    floor: float
    low: float
    by_magnitude: bool  # the peak is the largest magnitude, not the largest value
    activation_error: float
    weight_error: float


def scale_rows(tensor: SharedTensor, smooth: bool) -> RowScaling:
    """The best scaling of rows: with channel gains if `smooth`, otherwise without."""

    def cost(candidate: RowScaling) -> float:
        error = candidate.activation_error + candidate.weight_error
        return error * _TWO_SIDED_COST if candidate.by_magnitude else error

    strengths = _STRENGTHS if smooth else (0.0,)
    return min((candidate for strength in strengths for candidate in _candidates(tensor, strength)), key=cost)


def _candidates(tensor: SharedTensor, strength: float) -> Iterator[RowScaling]:
    profile = tensor.profile
    widths = np.maximum(profile.upper.extreme, profile.lower.extreme)
    gain = truncated_to_bfloat16(channel_gain(np.maximum(widths / (widths.max() + 1e-30), NARROWEST_CHANNEL), strength))
    weight_error = tensor.weight_error(gain)
    levels = tensor.scheme.bounds[1] - tensor.scheme.bounds[0]
    cost_of_unit_range = (tensor.sensitivity.per_channel * profile.nonzero) @ gain**-2 / (12 * levels**2)

    rows = profile.typical_rows * gain.astype(np.float32)
    highest = rows.max(axis=1).astype(np.float64)
    magnitudes = np.maximum(highest, -rows.min(axis=1))
    tiny = 1e-4 * float(magnitudes.mean()) + 1e-30  # keeps a row of zeros from dividing by zero
    error = float(np.mean((2 * magnitudes) ** 2) * cost_of_unit_range)
    yield RowScaling(strength, gain, tiny, -1.0, True, error, weight_error)

    deepest = max(float((profile.lower.reach * gain).max()), 0.0)
    for share in _NEGATIVE_SHARES if deepest else (0.0,):
        floor = max(deepest / share, tiny) if share else tiny  # high enough for the deepest value to fit
        error = float(np.mean(((1 + share) * np.maximum(highest, floor)) ** 2) * cost_of_unit_range)
        yield RowScaling(strength, gain, floor, -share, False, error, weight_error)
