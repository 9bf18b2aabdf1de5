"""Per-channel gains that let all channels use one grid, at the least cost to the weights that undo them.

The formula is that of `gains`, with each channel's width and its largest weight for sizes. The strength with the least
estimated error wins.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.core.algorithms.gains import channel_gain, truncated_to_bfloat16
from calibrant.core.algorithms.noise import Consumer, RangeChoice, choose_range
from calibrant.core.algorithms.sensitivity import Sensitivity
from calibrant.core.algorithms.tails import Profile
from calibrant.core.numerics import Scheme

_STRENGTHS = (0.35, 0.5, 0.65, 0.8, 0.9)  # each costs one search for a range
# Bounds relative to the widest channel and the largest weight, so that a dead channel gets no extreme gain.
NARROWEST_CHANNEL = 1 / 1024
_SMALLEST_WEIGHT = 1 / 32


@dataclass(frozen=True)
class SharedTensor:
    """A quantized tensor among those that must share the gains."""

    profile: Profile
    scheme: Scheme
    sensitivity: Sensitivity
    consumers: Sequence[Consumer]
    ceiling: float = np.inf  # of the Clip that makes it, which its grid must stay within

    def weight_error(self, gain: np.ndarray) -> float:
        return sum(consumer.weight_error(self.profile, gain) for consumer in self.consumers)


@dataclass(frozen=True)
class Smoothing:
    """Each tensor becomes `tensor * gain`, and is then quantized on its range."""

    strength: float
    gain: np.ndarray
    ranges: list[RangeChoice]
    weight_error: float

    @property
    def error(self) -> float:
        return sum(choice.error for choice in self.ranges) + self.weight_error


@dataclass(frozen=True)
class Smoother:
    tensors: Sequence[SharedTensor]
    clip: bool
    ceiling: float = np.inf  # no channel is raised beyond it

    def unchanged(self) -> Smoothing:
        channels = len(self.tensors[0].profile.mean)
        return self._judge(0.0, np.ones(channels))

    def best(self) -> Smoothing:
        widths = np.mean([_widths(tensor) for tensor in self.tensors], axis=0)
        widths = np.maximum(widths, NARROWEST_CHANNEL)
        weights = self._largest_weights()
        candidates = [self._judge(strength, self._gain(widths, weights, strength)) for strength in _STRENGTHS]
        return min(candidates, key=lambda candidate: candidate.error)

    def _largest_weights(self) -> np.ndarray | float:
        """On each channel, relative to the largest of the same layer."""
        peaks = [consumer.magnitudes.max(axis=0) for tensor in self.tensors for consumer in tensor.consumers]
        if not peaks:
            return 1.0
        return np.maximum(np.max([peak / (peak.max() + 1e-30) for peak in peaks], axis=0), _SMALLEST_WEIGHT)

    def _gain(self, widths: np.ndarray, weights: np.ndarray | float, strength: float) -> np.ndarray:
        gain = channel_gain(widths, strength, weights, (1 - strength) / 2)
        gain /= (gain * widths).max() / widths.max()  # the whole range stays as it was
        if np.isfinite(self.ceiling):
            # The grid clips in the Clip's place, so a channel that reaches the ceiling must keep its scale.
            highest = np.max([tensor.profile.upper.reach for tensor in self.tensors], axis=0)
            gain = np.maximum(np.minimum(gain, self.ceiling / np.maximum(highest, 1e-30)), 1)
        return truncated_to_bfloat16(gain)

    def _judge(self, strength: float, gain: np.ndarray) -> Smoothing:
        ranges = [
            choose_range(tensor.profile, tensor.sensitivity, tensor.scheme, gain, self.clip, tensor.ceiling)
            for tensor in self.tensors
        ]
        return Smoothing(strength, gain, ranges, sum(tensor.weight_error(gain) for tensor in self.tensors))


def _widths(tensor: SharedTensor) -> np.ndarray:
    """The share of the grid that each channel needs, given where the zero point is likely to fall."""
    below = np.maximum(tensor.profile.lower.reach, 0)
    above = np.maximum(tensor.profile.upper.reach, 0)
    if tensor.scheme.symmetric:
        share_below_zero = 0.5
    else:
        share_below_zero = np.clip(np.median(below / (below + above + 1e-30)), 0.01, 0.99)
    widths = np.maximum(below / share_below_zero, above / (1 - share_below_zero))
    return widths / (widths.max() + 1e-30)
