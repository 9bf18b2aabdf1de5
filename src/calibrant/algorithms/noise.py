"""The error that quantizing a tensor causes in the outputs of the layers that read it, and the range that suits it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from calibrant.algorithms.tails import Profile
from calibrant.numerics import Scheme

_SHARES = 2.0 ** np.arange(0.75, -3.1, -0.25)
_SAMPLED_OUTPUTS = 128
_LIKELY = 8
_DEAD = 1e-3  # of the mean power of the channels


@dataclass(frozen=True)
class Consumer:
    """A layer, as its input sees it. Errors are relative to the variance of the layer's output."""

    importance: np.ndarray  # of a unit of error in each input channel
    magnitudes: np.ndarray  # (some outputs, channels)
    rounding: float  # turns the mean square of the outputs' largest weights into the error of rounding them

    @classmethod
    def of(cls, matrix: np.ndarray, profile: Profile, groups: int, largest_code: int) -> Consumer:
        channels = len(profile.mean)
        weights = matrix.reshape(groups, len(matrix) // groups, channels // groups, -1)
        energy = np.einsum("goct,goct->gc", weights, weights).ravel().astype(np.float64)
        power = energy @ profile.power + 1e-60
        if groups > 1:  # each group has its own weight scales, which absorb a gain
            return cls(energy / power, np.zeros((1, channels)), 0.0)
        some = np.abs(weights[0, :: -(-len(matrix) // _SAMPLED_OUTPUTS)]).max(axis=2)
        return cls(energy / power, some, len(matrix) * weights.shape[3] / (12 * largest_code**2 * power))

    @classmethod
    def of_head(cls, matrix: np.ndarray, profile: Profile, largest_code: int) -> Consumer:
        """Only the logits of likely tokens count, and no error that they share. Their weights are not typical ones."""
        rows = profile.typical_rows[:_SAMPLED_OUTPUTS]
        likely = matrix[np.argpartition(rows @ matrix.T, -min(_LIKELY, len(matrix)))[:, -_LIKELY:]]
        differences = (likely - likely.mean(axis=1, keepdims=True)).reshape(-1, matrix.shape[1])
        return replace(cls.of(differences, profile, 1, largest_code), magnitudes=np.abs(likely[:, -1]))

    @classmethod
    def unknown(cls, profile: Profile) -> Consumer:
        """Float operators, which may well normalize each channel, so that a small one matters as much as a large."""
        power = profile.power
        return cls(1 / (len(power) * (power + _DEAD * power.mean()) + 1e-60), np.zeros((1, len(power))), 0.0)

    def weight_error(self, profile: Profile, gain: np.ndarray) -> float:
        peaks = (self.magnitudes / gain).max(axis=1)
        return float(self.rounding * np.mean(peaks**2) * (profile.variance @ gain**2))


@dataclass(frozen=True)
class Choice:
    low: float
    high: float
    error: float


def choose_range(
    profile: Profile, importance: np.ndarray, scheme: Scheme, gain: np.ndarray, shift: np.ndarray, clip: bool = True
) -> Choice:
    """The range for `(tensor - shift) * gain` with the least error from rounding and clipping together."""
    shares = _SHARES if clip else np.ones(1)
    tails = ((profile.lower, -shift), (profile.upper, shift))
    ends = [max(float(((tail.extreme - offset) * gain).max()), 0.0) for tail, offset in tails]
    if scheme.symmetric:
        ends = [max(ends)] * 2
    below, above = (
        tail.clipping_error(np.outer(end * shares, 1 / gain) + offset, importance)
        for end, (tail, offset) in zip(ends, tails, strict=True)
    )
    steps = np.add.outer(ends[0] * shares, ends[1] * shares) / (scheme.bounds[1] - scheme.bounds[0])
    exposed = np.where(shift == 0, profile.nonzero, 1.0)
    errors = steps**2 / 12 * ((importance * exposed) @ gain**-2) + np.add.outer(below, above)
    if scheme.symmetric:
        errors[~np.eye(len(shares), dtype=bool)] = np.inf
    i, j = np.unravel_index(np.argmin(errors), errors.shape)
    return Choice(float(-ends[0] * shares[i]), float(ends[1] * shares[j]), float(errors[i, j]))
