"""Figures over samples that can be worked out again for any resampling of them, and their 95% intervals."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

Statistic = Callable[[np.ndarray], float]
"""Takes how often each sample is counted, and gives the figure; NaN if those samples do not define it."""

Interval = tuple[float, float]

_Z = 1.96  # the normal distribution has 95% within this many standard deviations
_RESAMPLES = 400  # more would steady the bounds' last digit, and take longer


def ratio(numerators: ArrayLike, denominators: ArrayLike = 1.0) -> Statistic:
    """The sum of the numerators over that of the denominators. Without denominators, that is their mean."""
    above = np.asarray(numerators, np.float64)
    below = np.broadcast_to(np.asarray(denominators, np.float64), above.shape)

    def statistic(counts: np.ndarray) -> float:
        total = float(counts @ below)
        return float(counts @ above) / total if total else math.nan

    return statistic


def bootstrap(statistic: Statistic, samples: int) -> Interval | None:
    """The percentile interval from seeded resampling (Efron 1979). None for a single sample."""
    if samples < 2:
        return None
    random = np.random.default_rng(0)
    values = []
    for _ in range(_RESAMPLES):
        counts = np.bincount(random.integers(0, samples, samples), minlength=samples)
        values.append(statistic(counts.astype(np.float64)))
    defined = [value for value in values if math.isfinite(value)]
    if not defined:
        return None
    low, high = np.percentile(defined, [2.5, 97.5])
    return float(low), float(high)


def wilson(share: float, trials: int) -> Interval:
    """The score interval of a proportion (Wilson 1927). Unlike resampling, it has a width at 0% and at 100%."""
    prior = _Z**2 / trials
    centre = (share + prior / 2) / (1 + prior)
    reach = _Z * math.sqrt(share * (1 - share) / trials + prior / (4 * trials)) / (1 + prior)
    return max(centre - reach, 0.0), min(centre + reach, 1.0)


def spanning(first: Interval, second: Interval) -> Interval:
    return min(first[0], second[0]), max(first[1], second[1])
