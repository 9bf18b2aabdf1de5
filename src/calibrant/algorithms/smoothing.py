"""Per-channel gains and shifts that let all channels use one grid, at the least cost to the weights that undo them.

On one tensor this is smoothing. On the tensors between convolutions it is cross-layer equalization.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.algorithms.gains import truncated_to_bfloat16
from calibrant.algorithms.noise import Choice, Consumer, choose_range
from calibrant.algorithms.tails import Profile
from calibrant.numerics import Scheme

_STRENGTHS = (0.35, 0.5, 0.65, 0.8, 0.9)
_LARGEST_GAIN = 1024.0


@dataclass(frozen=True)
class SharedTensor:
    """A quantized tensor among those that must share the gains."""

    profile: Profile
    scheme: Scheme
    consumers: Sequence[Consumer]


@dataclass(frozen=True)
class Smoothing:
    """Each member becomes `(tensor - shift) * gain`, and is then quantized on its range."""

    strength: float
    gain: np.ndarray
    shift: np.ndarray
    ranges: list[Choice]
    error: float


class Smoother:
    def __init__(
        self, members: Sequence[SharedTensor], clip: bool, weight_share: float, ceiling: float = np.inf
    ) -> None:
        """`weight_share` is what later steps leave of the weights' error. No channel is raised beyond `ceiling`."""
        self._members, self._clip, self._weight_share, self._ceiling = members, clip, weight_share, ceiling
        self._consumers = [reader for member in members for reader in member.consumers]
        self._zeros = np.zeros(len(members[0].profile.mean))
        typical = np.mean([reader.importance for reader in self._consumers] or [self._zeros + 1], axis=0)
        self._importance = [
            np.sum([r.importance for r in m.consumers], axis=0) if m.consumers else typical for m in members
        ]

    def unchanged(self) -> Smoothing:
        return self._judge(0.0, self._zeros + 1, self._zeros)

    def best(self, shifted: bool) -> Smoothing:
        profile = self._members[0].profile
        shift = truncated_to_bfloat16((profile.upper.reach - profile.lower.reach) / 2) if shifted else self._zeros
        widths = np.mean([_widths(member, shift) for member in self._members], axis=0)
        peaks = [reader.magnitudes.max(axis=0) for reader in self._consumers if reader.rounding]
        weights = np.max([peak / (peak.max() + 1e-30) for peak in peaks] or [self._zeros + 1], axis=0)
        widths, weights = np.maximum(widths, 1 / _LARGEST_GAIN), np.maximum(weights, 1 / 32)
        candidates = []
        for strength in _STRENGTHS:
            gain = widths**-strength * weights ** ((1 - strength) / 2)
            gain /= (gain * widths).max() / widths.max()
            if np.isfinite(self._ceiling):
                highest = np.max([member.profile.upper.reach for member in self._members], axis=0)
                gain = np.maximum(np.minimum(gain, self._ceiling / np.maximum(highest, 1e-30)), 1)
            candidates.append(self._judge(strength, truncated_to_bfloat16(gain), shift))
        return min(candidates, key=lambda candidate: candidate.error)

    def _judge(self, strength: float, gain: np.ndarray, shift: np.ndarray) -> Smoothing:
        ranges = [
            choose_range(member.profile, importance, member.scheme, gain, shift, self._clip)
            for member, importance in zip(self._members, self._importance, strict=True)
        ]
        weights = sum(reader.weight_error(m.profile, gain) for m in self._members for reader in m.consumers)
        error = sum(choice.error for choice in ranges) + self._weight_share * weights
        return Smoothing(strength, gain, shift, ranges, error)


def _widths(member: SharedTensor, shift: np.ndarray) -> np.ndarray:
    """The share of the grid that each channel needs, given where the zero point is likely to fall."""
    below = np.maximum(member.profile.lower.reach + shift, 0)
    above = np.maximum(member.profile.upper.reach - shift, 0)
    zero = 0.5 if member.scheme.symmetric else np.clip(np.median(below / (below + above + 1e-30)), 0.01, 0.99)
    widths = np.maximum(below / zero, above / (1 - zero))
    return widths / (widths.max() + 1e-30)
