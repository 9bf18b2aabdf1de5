"""The error that quantizing a tensor causes at the model's output, and the range that makes it least.

A grid of step s rounds with errors of variance s**2 / 12. A wider range has larger steps; a narrower one clips.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from calibrant.core.algorithms.sensitivity import Sensitivity
from calibrant.core.algorithms.tails import Profile
from calibrant.core.numerics import Scheme

# The candidates for each end of a range, as shares of the extreme that was seen: a quarter of a bit apart.
_SHARES = 2.0 ** np.arange(0.75, -3.1, -0.25)
_SAMPLED_OUTPUTS = 128  # of a layer, to estimate its weights' error from; more are slower
_MOST_LIKELY_CLIPPING = 0.5  # of the rounding error; at the best range for exponential tails it is less
_DEAD = 1e-3  # a channel with less than this share of the mean power is not worth resolving


@dataclass(frozen=True)
class RangeChoice:
    low: float
    high: float
    error: float
    guessed: float = 0.0  # the part of the error that comes from clipping

    @property
    def likely_error(self) -> float:
        """The model of the tails errs on the safe side, which suits choosing a range but not judging a layer."""
        rounding = self.error - self.guessed
        return rounding + min(self.guessed, rounding * _MOST_LIKELY_CLIPPING)


@dataclass(frozen=True)
class Consumer:
    """A layer's weights, as far as a gain on its input changes their rounding: dividing by it moves each row's peak."""

    magnitudes: np.ndarray  # (some outputs, channels)
    costs: np.ndarray  # of each of those outputs, for a peak of 1 and an input of power 1

    @classmethod
    def of(cls, matrix: np.ndarray, channels: int, output_sensitivity: np.ndarray, largest_code: int) -> Consumer:
        """For a layer without groups. Each group of any other has its own scales, which absorb a gain."""
        rows, costs = rows_that_matter(matrix, output_sensitivity)
        by_channel = np.abs(rows).reshape(len(rows), channels, -1)
        taps = by_channel.shape[2]
        return cls(by_channel.max(axis=2), costs * taps / (12 * largest_code**2))

    def weight_error(self, profile: Profile, gain: np.ndarray) -> float:
        peaks = (self.magnitudes / gain).max(axis=1)
        return float((self.costs @ peaks**2) * (profile.variance @ gain**2))


def rows_that_matter(matrix: np.ndarray, output_sensitivity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some rows of a weight, and costs with which their errors stand for those of all.

    Rows are drawn evenly by their likely share of the error, so that a few tokens can stand for a vocabulary.
    """
    sizes = np.einsum("oc,oc->o", matrix, matrix).astype(np.float64) + 1e-60
    shares = np.cumsum(sizes * output_sensitivity + 1e-120)
    drawn = np.searchsorted(shares, (np.arange(_SAMPLED_OUTPUTS) + 0.5) / _SAMPLED_OUTPUTS * shares[-1])
    numbers, counts = np.unique(drawn, return_counts=True)
    return matrix[numbers], counts / _SAMPLED_OUTPUTS * shares[-1] / sizes[numbers]


def channel_energy(matrix: np.ndarray, channels: int, groups: int) -> np.ndarray:
    """For each input channel, the sum of the squares of the weights that multiply it."""
    weights = matrix.reshape(groups, len(matrix) // groups, channels // groups, -1)
    return np.einsum("goct,goct->gc", weights, weights).ravel().astype(np.float64)


def relative_to_each_channel(profile: Profile) -> np.ndarray:
    """The sensitivity of a tensor whose consumers may normalize each channel, so that a small one matters as much."""
    power = profile.power
    return 1 / (len(power) * (power + _DEAD * power.mean()) + 1e-60)


def choose_range(
    profile: Profile,
    sensitivity: Sensitivity,
    scheme: Scheme,
    gain: np.ndarray,
    clip: bool = True,
    ceiling: float = np.inf,
) -> RangeChoice:
    """The range for `tensor * gain` with the least error from rounding and clipping together.

    It ends at `ceiling` or below.
    """
    lowest = max(float((profile.lower.extreme * gain).max()), 0.0)
    highest = max(float((profile.upper.extreme * gain).max()), 0.0)
    lows, highs = _candidates(lowest, highest, scheme, _SHARES if clip else np.ones(1))
    highs = np.minimum(highs, ceiling)

    costs = sensitivity.per_channel
    relative = costs / (costs @ profile.power + 1e-60)
    below = profile.lower.clipping_error(np.outer(lows, 1 / gain), relative) @ costs
    above = profile.upper.clipping_error(np.outer(highs, 1 / gain), relative) @ costs
    rounding_cost = (costs * profile.nonzero) @ gain**-2
    return _best(
        lows,
        highs,
        scheme,
        rounding_cost,
        below * sensitivity.lower_amplification,
        above * sensitivity.upper_amplification,
    )


def choose_range_from_histogram(
    values: np.ndarray, counts: np.ndarray, sensitivity: Sensitivity, scheme: Scheme, clip: bool = True
) -> RangeChoice:
    """The same for a tensor whose channels are not known."""
    shares = _SHARES[_SHARES <= 1] if clip else np.ones(1)
    lows, highs = _candidates(max(-values[0], 0.0), max(values[-1], 0.0), scheme, shares)
    costs = sensitivity.total * counts / counts.sum()
    below = np.maximum(-values - lows[:, None], 0) ** 2 @ costs
    above = np.maximum(values - highs[:, None], 0) ** 2 @ costs
    rounding_cost = float(costs[values != 0].sum())
    return _best(
        lows,
        highs,
        scheme,
        rounding_cost,
        below * sensitivity.lower_amplification,
        above * sensitivity.upper_amplification,
    )


def _candidates(lowest: float, highest: float, scheme: Scheme, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The magnitudes to try for the two ends."""
    if scheme.symmetric:
        lowest = highest = max(lowest, highest)
    return lowest * shares, highest * shares


def _best(
    lows: np.ndarray, highs: np.ndarray, scheme: Scheme, rounding_cost: float, below: np.ndarray, above: np.ndarray
) -> RangeChoice:
    steps = np.add.outer(lows, highs) / (scheme.bounds[1] - scheme.bounds[0])
    errors = steps**2 / 12 * rounding_cost + np.add.outer(below, above)
    if scheme.symmetric:
        errors[~np.eye(len(lows), dtype=bool)] = np.inf
    low, high = np.unravel_index(np.argmin(errors), errors.shape)
    return RangeChoice(float(-lows[low]), float(highs[high]), float(errors[low, high]), float(below[low] + above[high]))
