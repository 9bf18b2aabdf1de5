"""Figures from samples, with their 95% intervals.

An interval comes from the Bayesian bootstrap (Rubin 1981): the figure is worked out again under many random weightings
of the samples. That alone is too narrow where a few samples hold most of the error, since the worst have not been seen
yet. So each bound is taken with one more sample, which lies beyond all that were seen. For a share of samples, this
gives Clopper and Pearson's exact interval. For a continuous figure, the unseen sample is put where the spacing of the
worst ones points to (Hill 1975).

Samples count only as far as they are independent: a sample that is repeated counts once, and the interval widens where
the samples of a batch are alike, as in sorted data.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

Statistic = Callable[[np.ndarray], float]
"""Takes how often each sample is counted, and gives the figure; NaN if those samples do not define it."""

Interval = tuple[float, float]

_TAIL = 0.025  # beyond each bound
_Z = 1.96  # the normal distribution has that much beyond this many standard deviations
_WEIGHTINGS = 2000  # more would steady the bounds' last digit, and take longer
_MOST_UNITS = 400  # more samples are joined with their neighbours, which bounds the time
# How far the unseen sample lies beyond the worst, in Hill's mean spacing of the logarithms. Further is safer and wider.
# Chosen on simulated errors with normal, log-normal and Pareto tails.
_UNSEEN_SPACINGS = 2.0
_FARTHEST_UNSEEN = 1e4  # times the worst sample's error; reached only where the worst lie orders of magnitude apart


@dataclass(frozen=True)
class Estimate:
    """A figure as it was measured, and the 95% bounds on what it is for all data of that kind."""

    value: float
    interval: Interval | None  # None from a single sample
    finest_loss: float = 0.0  # for a figure that is counted: these samples could show no loss to be smaller than this
    # The bounds that its margins give, where the count is unlucky and lies beyond them. `interval` takes in both.
    by_margins: Interval | None = None

    def mapped(self, function: Callable[[float], float]) -> Estimate:
        """The estimate of a function of the figure. The function may rise or fall, but not both."""

        def of_bounds(bounds: Interval | None) -> Interval | None:
            return bounds and (min(map(function, bounds)), max(map(function, bounds)))

        return Estimate(function(self.value), of_bounds(self.interval), self.finest_loss, of_bounds(self.by_margins))

    def widened_to(self, low: float, high: float) -> Estimate:
        own_low, own_high = self.interval or (self.value, self.value)
        return Estimate(self.value, (min(own_low, low), max(own_high, high)), self.finest_loss)


def lowest(estimates: Sequence[Estimate]) -> Estimate:
    """The estimate of the lowest of several figures."""
    value = min(estimate.value for estimate in estimates)
    finest_loss = max(estimate.finest_loss for estimate in estimates)
    intervals = [estimate.interval for estimate in estimates if estimate.interval]
    if len(intervals) < len(estimates):
        return Estimate(value, None, finest_loss)
    return Estimate(value, (min(low for low, _ in intervals), min(high for _, high in intervals)), finest_loss)


def narrowed(counted: Estimate, expected: Estimate | None, trials: float) -> Estimate:
    """A loss that was counted, with the interval that its margins give, unless the count contradicts them.

    Margins say nothing of a kind of sample that was not seen. The next is worse than all so far with a chance of
    1 / (trials + 1), so no bound is finer than that.
    """
    if expected is None or expected.interval is None or counted.interval is None:
        return counted
    low, high = counted.interval
    if not low <= expected.value <= high:
        return counted
    finest_loss = 1 / (trials + 1)
    bounds = max(expected.interval[0], low), min(max(expected.interval[1], finest_loss), high)
    estimate = Estimate(counted.value, bounds, finest_loss).widened_to(counted.value, counted.value)
    return replace(estimate, by_margins=bounds) if counted.value > bounds[1] else estimate


def ratio(numerators: ArrayLike, denominators: ArrayLike = 1.0) -> Statistic:
    """The sum of the numerators over that of the denominators. Without denominators, that is their mean."""
    above = np.asarray(numerators, np.float64)
    below = np.broadcast_to(np.asarray(denominators, np.float64), above.shape)

    def statistic(counts: np.ndarray) -> float:
        total = float(counts @ below)
        return float(counts @ above) / total if total else math.nan

    return statistic


def wilson(share: float, trials: float) -> Interval:
    """The score interval of a proportion (Wilson 1927). It has a width also at 0% and at 100%."""
    prior = _Z**2 / trials
    centre = (share + prior / 2) / (1 + prior)
    reach = _Z * math.sqrt(share * (1 - share) / trials + prior / (4 * trials)) / (1 + prior)
    return max(centre - reach, 0.0), min(centre + reach, 1.0)


class Sampling:
    """How some samples were drawn: which are the same, and which share a batch. It gives the intervals of figures.

    Args:
        identities: For each sample, something that is equal only for its repetitions.
        batches: For each sample, the number of its batch.
    """

    def __init__(self, identities: Sequence[Hashable], batches: Sequence[int]) -> None:
        numbers: dict[Hashable, int] = {}
        self._identities = np.array([numbers.setdefault(identity, len(numbers)) for identity in identities], int)
        self._batches = np.asarray(batches, int)
        self.distinct = len(numbers)
        self._units = min(self.distinct, _MOST_UNITS)
        self._unit_of = self._identities * self._units // max(self.distinct, 1)

    def __len__(self) -> int:
        return len(self._identities)

    def subset(self, indices: Sequence[int]) -> Sampling:
        return Sampling(self._identities[indices].tolist(), self._batches[indices].tolist())

    @cached_property
    def by_batch(self) -> Sampling:
        """For a figure that is known only for whole batches, and is shared evenly among their samples."""
        return Sampling(self._batches.tolist(), self._batches.tolist())

    def loss(
        self, lost: ArrayLike, out_of: ArrayLike = 1.0, rivals: int = 1, worst_unseen: float = math.inf
    ) -> Estimate:
        """The ratio of two sums over the samples, such as noise over signal. Neither is negative, and less is better.

        Args:
            lost: Each sample's part of the numerator.
            out_of: Its part of the denominator, which must not be 0 in all.
            rivals: The number of such figures, if the worst of them is reported. That one is likely to be unlucky.
            worst_unseen: The unseen sample's ratio is at most this, or else that of the worst one seen.
        """
        losses = self._by_unit(lost)
        sizes = self._by_unit(out_of)
        value = float(losses.sum() / sizes.sum())
        if self._units < 2:
            return Estimate(value, None)
        if value == 0:
            return Estimate(value, (0.0, 0.0))
        residuals = losses / value - sizes
        best = residuals.argmin()
        worst = max(min(_beyond(residuals), (worst_unseen / value - 1) * sizes.mean()), residuals.max())
        low = self._bound(residuals, sizes, residuals[best], sizes[best], _TAIL / rivals)
        high = self._bound(residuals, sizes, worst, sizes.mean(), 1 - _TAIL)
        # On a scale of logarithms, so that the lower bound stays above 0.
        factors = np.clip([1 + low, 1 + high], [0, 1], [1, 1e6]) ** self._widening(residuals)
        return Estimate(value, (value * float(factors[0]), value * float(factors[1])))

    def share(self, kept: ArrayLike, counted: ArrayLike, expected_loss: Estimate | None = None) -> Estimate | None:
        """The share of some things that is kept, such as classes, boxes or words. None if there were none.

        Args:
            kept: How many were kept in each sample.
            counted: How many it has.
            expected_loss: The share that is likely to be lost, judged by margins. It varies far less than the count.
        """
        sizes = np.asarray(counted, np.float64)
        if not sizes.any():
            return None
        trials = self.trials(float(sizes.sum()))
        lost = self.loss(sizes - np.asarray(kept, np.float64), sizes).mapped(lambda share: min(max(share, 0.0), 1.0))
        lost = replace(lost.widened_to(*wilson(lost.value, trials)), finest_loss=wilson(0.0, trials)[1])
        estimate = narrowed(lost, expected_loss, trials).mapped(lambda share: 1 - share)
        counted_share = float(np.clip(np.sum(kept) / sizes.sum(), 0, 1))  # 1 - (1 - x) is not always x
        return replace(estimate, value=counted_share)

    def mean(self, values: ArrayLike) -> Estimate:
        """Of values that cannot lie much beyond those that were seen."""
        estimate = self.estimate(ratio(values), has_tail=False)
        assert estimate
        return estimate

    def estimate(self, statistic: Statistic, has_tail: bool = True) -> Estimate | None:
        """Of any figure that changes smoothly with the samples' weights. None if the samples do not define it.

        Leaving out each sample in turn shows its influence (the jackknife), and the figure is taken as a mean of those.
        """
        value = statistic(np.ones(len(self)))
        if math.isnan(value):
            return None
        if self._units < 2:
            return Estimate(value, None)
        without = np.array([statistic((self._unit_of != unit).astype(np.float64)) for unit in range(self._units)])
        if not np.isfinite(without).all():  # it rests on one sample
            return Estimate(value, None)
        influences = (self._units - 1) * (without.mean() - without)
        sizes = np.ones(self._units)
        farthest = _beyond if has_tail else np.max
        low = self._bound(influences, sizes, -farthest(-influences), 1.0, _TAIL)
        high = self._bound(influences, sizes, farthest(influences), 1.0, 1 - _TAIL)
        widening = self._widening(influences)
        return Estimate(value, (value + widening * min(low, 0.0), value + widening * max(high, 0.0)))

    def score(self, statistic: Statistic) -> Estimate | None:
        """As `estimate`, for a figure from 0 to 1 that is 1 where nothing is lost."""
        estimate = self.estimate(statistic)
        if estimate is None:
            return None
        finest_loss = 1 / (self.distinct + 1)
        estimate = estimate.widened_to(1 - finest_loss, 0.0) if estimate.interval else estimate.widened_to(0.0, 1.0)
        return replace(estimate.mapped(lambda score: min(max(score, 0.0), 1.0)), finest_loss=finest_loss)

    def trials(self, count: float) -> float:
        """How many of these things, counted over all samples, are not repetitions."""
        return count * self.distinct / len(self)

    def _by_unit(self, values: ArrayLike) -> np.ndarray:
        return np.bincount(self._unit_of, np.broadcast_to(np.asarray(values, np.float64), self._unit_of.shape))

    @cached_property
    def _weightings(self) -> np.ndarray:
        """Dirichlet weights, but for a factor that each ratio cancels. The last column is the unseen sample's."""
        return np.random.default_rng(0).standard_exponential((_WEIGHTINGS, self._units + 1))

    def _bound(self, residuals: np.ndarray, sizes: np.ndarray, unseen: float, its_size: float, level: float) -> float:
        """A quantile of how far the figure moves under the weightings."""
        totals = self._weightings @ np.append(sizes, its_size)
        return float(np.quantile(self._weightings @ np.append(residuals, unseen) / totals, level))

    def _widening(self, residuals: np.ndarray) -> float:
        """The root of Kish's design effect, where batches differ by more than chance explains. Otherwise 1."""
        _, first_samples = np.unique(self._unit_of, return_index=True)
        _, batch_of = np.unique(self._batches[first_samples], return_inverse=True)
        count = batch_of.max() + 1
        peak = np.abs(residuals).max()
        if count < 2 or not peak:
            return 1.0
        scaled = residuals / peak
        effect = np.sum(np.bincount(batch_of, scaled) ** 2) / np.sum(scaled**2) * count / (count - 1)
        return math.sqrt(effect) if effect > 1 + 3 * math.sqrt(2 / (count - 1)) else 1.0


def _beyond(values: np.ndarray) -> float:
    """A value beyond the largest: close to it where the largest lie close together, and far where they do not."""
    base = values.min()
    excesses = np.sort(values - base)[::-1]
    # The spacing leaves out the very largest. If that stands alone, it is itself the kind of sample that is feared.
    largest = excesses[1 : round(math.sqrt(len(values))) + 2]
    largest = largest[largest > 1e-10 * excesses[0]]  # the others are equal to the base, but for rounding
    if len(largest) < 2:
        return float(values.max())
    spacing = np.mean(np.log(largest[:-1] / largest[-1]))
    return float(base + excesses[0] * min(math.exp(_UNSEEN_SPACINGS * spacing), _FARTHEST_UNSEEN))
