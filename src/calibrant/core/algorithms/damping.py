"""Damps a Hessian H = X'X, so that error feedback holds on other data than the rows X.

    H + (own + 0.25 * columns / rows) * diag(H) + typical * median(diag(H)) * I

With X'X alone, error feedback pushes the error into the directions that the calibration data happens to leave unused,
and data of another kind uses them. The first term weakens the correlations, the more so the fewer rows show them, as in
Schäfer and Strimmer 2005, "A Shrinkage Approach to Large-Scale Covariance Matrix Estimation". The second is GPTQ's, and
keeps quiet columns from being given up. It takes the median, since a few outlier channels would dominate the mean.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

_FOR_FEW_ROWS = 0.25  # more is safer on new data, and closer to nearest rounding


@dataclass(frozen=True)
class Damping:
    own: float
    typical: float

    def diagonal(self, energy: np.ndarray, rows: int | None) -> np.ndarray:
        """The damped diagonal, from the plain one along the last axis. `rows` is None if no correlations are used."""
        own = self.own + (_FOR_FEW_ROWS * energy.shape[-1] / max(rows, 1) if rows is not None else 0.0)
        # The mean matters only where most channels are dead.
        typical = np.median(energy, axis=-1, keepdims=True) + 1e-4 * energy.mean(axis=-1, keepdims=True) + 1e-30
        return (1 + own) * energy + self.typical * typical

    def applied_to(self, gram: np.ndarray, rows: int) -> np.ndarray:
        """A damped copy of the Gram matrices in the last two axes, in float64."""
        hessian = np.array(gram, np.float64)
        diagonal = np.einsum("...ii->...i", hessian)
        diagonal[:] = self.diagonal(diagonal, rows)
        return hessian


# For 8 bits, from sampled rows: GPTQ's 1%, and just enough of its own to stay positive definite.
LIGHT = Damping(own=1e-5, typical=0.01)
# Below 8 bits. More of either costs a little on text like the calibration's, and gains on other text. Chosen on
# SmolLM2-135M, calibrated on WikiText and scored on WikiText and on Python code.
STRONG = Damping(own=0.35, typical=0.5)
