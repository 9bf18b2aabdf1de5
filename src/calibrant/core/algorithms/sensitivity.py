"""How much the errors in one tensor matter at the model's output.

With g the gradient of the output, as `calibrant.graph.gradients` finds it, errors e in a tensor cost E[(g . e)**2]:

- Rounding errors are independent, so those of variance v_c in channel c cost the sum of v_c * S_c, where S_c is the
  sum of g**2 over the channel.
- Clipping errors share a sign, and fall on the largest values, which may matter more than the others: a detector's
  peaks are its objects. So each side is clipped halfway on paper, and its true cost (g . e)**2 is held against what
  independent errors of that size would cost. The ratio is that side's `amplification`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.core.stats.compiling import kernel
from calibrant.core.stats.kernels import channel_extremes

# One odd sample, such as a silent clip, must not decide: its reading counts at most this many times the median's.
_LARGEST_READING = 8.0
# Clipping is not a small error, so a low gradient proves nothing; and a few draws make a noisy ratio.
_LEAST_AMPLIFICATION = 1.0
_MOST_AMPLIFICATION = 1000.0
_HEADER = 6  # the numbers in a reading before those for each channel


@dataclass(frozen=True)
class Sensitivity:
    """Costs are squared errors relative to the output's own energy, so 1e-3 is 30 dB."""

    per_channel: np.ndarray  # the cost of independent errors of variance 1; a single value if channels are not known
    lower_amplification: float = 1.0
    upper_amplification: float = 1.0

    @property
    def total(self) -> float:
        return float(self.per_channel.sum())

    def __add__(self, other: Sensitivity) -> Sensitivity:
        """For a tensor that has both uses."""
        share = self.total / (self.total + other.total + 1e-60)
        return Sensitivity(
            self.per_channel + other.per_channel,
            share * self.lower_amplification + (1 - share) * other.lower_amplification,
            share * self.upper_amplification + (1 - share) * other.upper_amplification,
        )


@dataclass(frozen=True)
class TensorEstimate:
    """What the backward passes showed of one tensor."""

    sensitivity: Sensitivity
    variance: np.ndarray  # of each channel's values
    spread: float  # from the lowest to the highest value in a run
    elements: float  # in one sample


def take_reading(values: np.ndarray, gradient: np.ndarray, samples: int) -> np.ndarray:
    """One run's findings as a flat float32 array, which statistics store. Both are (before, channels, after)."""
    values, gradient = (np.require(array, np.float32, ["C", "W"]) for array in (values, gradient))
    count = values.shape[0] * values.shape[2]
    low, high = channel_extremes(values)
    mean = values.mean(axis=(0, 2))
    marks = np.stack([mean, (mean + low) / 2, (mean + high) / 2])
    squares, per_channel, *excesses = _channel_sums(values, gradient, marks)

    sides = []
    for along_gradient, squared in (excesses[:2], excesses[2:]):
        sides += [along_gradient.sum() ** 2, squared @ per_channel / count]
    header = [values.size / samples, high.max() - low.min(), *sides]
    return np.nan_to_num(np.concatenate([header, per_channel, squares / count]).astype(np.float32))


@kernel
def _channel_sums(values: np.ndarray, gradient: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """Six sums for each channel, in one pass. `marks` are its mean, and where its lower and upper side are clipped.

    They are the squares of the centred values and of the gradient; then for each side, the excess times the gradient,
    and the square of the excess.
    """
    outer, channels, inner = values.shape
    sums = np.zeros((6, channels))
    for i in range(outer):
        # The innermost loop must run along memory to vectorize: over the channels if they come last.
        if inner == 1:
            row, slopes = values[i].reshape(channels), gradient[i].reshape(channels)
            for c in range(channels):
                sums[0, c] += (row[c] - marks[0, c]) ** 2
                sums[1, c] += np.float64(slopes[c]) ** 2
            for side in range(2):
                for c in range(channels):
                    excess = max((row[c] - marks[1 + side, c]) * (2.0 * side - 1), 0.0)
                    sums[2 + 2 * side, c] += excess * slopes[c]
                    sums[3 + 2 * side, c] += excess * excess
            continue
        for c in range(channels):
            run, slopes = values[i, c], gradient[i, c]
            mean, lowest, highest = marks[0, c], marks[1, c], marks[2, c]
            squares = energy = lower_cost = lower_squares = upper_cost = upper_squares = 0.0
            for j in range(inner):
                slope = np.float64(slopes[j])
                below, above = max(lowest - run[j], 0.0), max(run[j] - highest, 0.0)
                squares += (run[j] - mean) ** 2
                energy += slope * slope
                lower_cost += below * slope
                lower_squares += below * below
                upper_cost += above * slope
                upper_squares += above * above
            for index, total in enumerate((squares, energy, lower_cost, lower_squares, upper_cost, upper_squares)):
                sums[index, c] += total
    return sums


def combine_readings(readings: Sequence[np.ndarray]) -> TensorEstimate:
    # A tensor whose number of channels varies has no fixed ones; the first run then speaks for it.
    stacked = np.array([reading for reading in readings if reading.shape == readings[0].shape], np.float64)
    elements, spread = stacked[:, :2].mean(axis=0)
    per_channel, variance = np.split(stacked[:, _HEADER:], 2, axis=1)

    totals = per_channel.sum(axis=1)
    limit = _LARGEST_READING * np.median(totals[totals > 0]) if totals.any() else 1.0
    weights = limit / np.maximum(totals, limit) / len(stacked)
    lower_true, lower_independent, upper_true, upper_independent = weights @ stacked[:, 2:_HEADER]
    sensitivity = Sensitivity(
        weights @ per_channel,
        _amplification(lower_true, lower_independent),
        _amplification(upper_true, upper_independent),
    )
    return TensorEstimate(sensitivity, variance.mean(axis=0), float(spread), float(elements))


def _amplification(true_cost: float, cost_if_independent: float) -> float:
    return float(np.clip(true_cost / (cost_if_independent + 1e-60), _LEAST_AMPLIFICATION, _MOST_AMPLIFICATION))
