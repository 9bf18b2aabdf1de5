"""A scale for each row, found at run time: for inputs whose rows differ too much in size to share one range."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from calibrant.algorithms.gains import truncated_to_bfloat16
from calibrant.algorithms.smoothing import SharedTensor

_STRENGTHS = (0.2, 0.35, 0.5, 0.65)
_NEGATIVE_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32)
_TWO_SIDED_COST = 1.2


@dataclass(frozen=True)
class RowScaling:
    """Each row of `tensor * gain` is divided by its largest value, or by `floor` if that is more.

    It then lies between `low` and 1. Where `low` is -1, the largest magnitude is taken instead.
    """

    strength: float
    gain: np.ndarray
    floor: float
    low: float
    error: float


def scale_rows(member: SharedTensor, weight_share: float, smooth: bool) -> RowScaling:
    profile = member.profile
    widths = np.maximum(profile.upper.extreme, profile.lower.extreme)
    widths = np.maximum(widths / (widths.max() + 1e-30), 1 / 1024)
    importance = sum(reader.importance for reader in member.consumers) * profile.nonzero
    levels = member.scheme.bounds[1] - member.scheme.bounds[0]
    candidates = []
    for strength in _STRENGTHS if smooth else (0.0,):
        gain = truncated_to_bfloat16(widths**-strength)
        rows = profile.typical_rows * gain.astype(np.float32)
        highest, lowest = rows.max(axis=1).astype(np.float64), rows.min(axis=1).astype(np.float64)
        magnitude = np.maximum(highest, -lowest)
        tiny = 1e-4 * float(magnitude.mean()) + 1e-30
        deepest = max(float((profile.lower.reach * gain).max()), 0.0)
        noise = importance @ gain**-2 / (12 * levels**2)
        weights = weight_share * sum(reader.weight_error(profile, gain) for reader in member.consumers)
        both = _TWO_SIDED_COST * (4 * np.mean(magnitude**2) * noise + weights)
        candidates.append(RowScaling(strength, gain, tiny, -1.0, float(both)))
        for share in _NEGATIVE_SHARES if deepest else (0.0,):
            floor = max(deepest / share, tiny) if share else tiny
            error = (1 + share) ** 2 * np.mean(np.maximum(highest, floor) ** 2) * noise + weights
            candidates.append(RowScaling(strength, gain, floor, -share, float(error)))
    return min(candidates, key=lambda candidate: candidate.error)
