"""Clip where the squared error is least."""

from dataclasses import dataclass

import numpy as np

from calibrant.calibrators.extremes import real_values
from calibrant.numerics import Scheme
from calibrant.stats import ActivationStats

_COARSE = 2.0 ** -np.arange(0, 8, 0.25)
_FINE = 2.0 ** np.linspace(0.25, -0.25, 17)


@dataclass(frozen=True)
class MSE:
    """The range whose grid gives the least mean squared error, rounding and clipping together."""

    def compute_range(self, stats: ActivationStats, scheme: Scheme) -> tuple[float, float]:
        real = real_values(stats)
        values, counts = real._points()
        low, high = min(real.min_val, 0.0), max(real.max_val, 0.0)

        def error(ends: tuple[float, float]) -> float:
            return float((scheme.grid(*ends).snap(values) - values) ** 2 @ counts)

        best = low, high
        for shares in (_COARSE, _FINE):
            if scheme.symmetric:
                limits = max(-best[0], best[1]) * shares
                best = min(((max(low, -limit), min(high, limit)) for limit in limits), key=error)
                continue
            if high:
                best = min(((best[0], min(high, best[1] * share)) for share in shares), key=error)
            if low:
                best = min(((max(low, best[0] * share), best[1]) for share in shares), key=error)
        return float(best[0]), float(best[1])
