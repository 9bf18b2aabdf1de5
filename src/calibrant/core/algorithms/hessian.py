"""`Hessian`: what the solver knows of a layer's input, as the damped H = X'X of its rows X."""

from __future__ import annotations

from threading import Lock

import numpy as np

from calibrant.core.algorithms.damping import STRONG
from calibrant.core.algorithms.gptq import HessianFactor
from calibrant.core.stats import GramStats
from calibrant.errors import CalibrantError


class Hessian:
    """The Hessian of one input, shared by the layers that read it. It is factored on first use.

    Args:
        observed: The sums over the input's rows, or only the mean square of each channel.
        gain: A factor for each channel, by which the input will be multiplied.

    Attributes:
        gram: Those sums, if they were given.
        importance: The diagonal of H.
    """

    def __init__(self, observed: GramStats | np.ndarray, gain: np.ndarray | None = None) -> None:
        self.gram: GramStats | None = None
        if isinstance(observed, GramStats):
            self.gram = observed
            count = max(observed.count, 1)
            self._energy = np.diag(observed.gram).astype(np.float64) / count
        else:
            self._energy = observed.astype(np.float64)
        if not np.isfinite(self._energy).all():
            raise CalibrantError("The squares of a layer's input overflow float32. Check the scale of the data.")

        self._gain = np.ones(len(self._energy), np.float32) if gain is None else gain
        diagonal = STRONG.diagonal(self._energy, self.gram.count if self.gram else None) * self._gain**2
        self._unit = diagonal.mean()  # H is kept in this unit, which keeps it within float32
        self.importance = (diagonal / self._unit).astype(np.float32)
        self._factors: dict[int, HessianFactor] = {}
        self._lock = Lock()

    @classmethod
    def of_energy(cls, energy: np.ndarray) -> Hessian:
        """A Hessian without correlations, and so without error feedback.

        Args:
            energy: The mean square of each channel of the input.
        """
        return cls(energy)

    def uncorrelated(self) -> Hessian:
        """The same Hessian without correlations."""
        return Hessian.of_energy(self._energy * self._gain**2)

    def blocks(self, block_size: int) -> list[np.ndarray]:
        """The columns of each block. The blocks, and the columns within each, go from the quietest to the busiest."""
        starts = range(0, len(self.importance), block_size)
        blocks = [start + np.argsort(self.importance[start : start + block_size], kind="stable") for start in starts]
        return sorted(blocks, key=lambda columns: self.importance[columns[-1]])

    def factor(self, block_size: int) -> HessianFactor:
        """H as L D L', with the columns in the order of `blocks`."""
        gram, scaling = self.correlations()
        with self._lock:
            if block_size not in self._factors:
                order = np.concatenate(self.blocks(block_size))
                hessian = gram[np.ix_(order, order)]
                hessian *= scaling[order]
                hessian *= scaling[order, None]
                np.fill_diagonal(hessian, self.importance[order])
                self._factors[block_size] = HessianFactor.of_sorted(hessian[None], order)
            return self._factors[block_size]

    def correlations(self) -> tuple[np.ndarray, np.ndarray]:
        """G and s, for which H_jk = s_j G_jk s_k off the diagonal. H itself would take as much memory again."""
        assert self.gram
        scaling = self._gain / np.sqrt(self._unit * max(self.gram.count, 1))
        return self.gram.gram.astype(np.float32, copy=False), scaling.astype(np.float32)

    def correction(self, weights: np.ndarray, rows: slice, block_size: int) -> np.ndarray | float:
        """The change of some rows of a weight that brings their output closest to the float model's.

        If the layer reads X where the float model has X + E, and its output is added to a tensor that lacks R, this is
        (W E'X + R'X) H^-1, as in Arai and Ichikawa 2025, "Quantization Error Propagation", with R added.

        Args:
            weights: Those rows, for the input times the gain.
            rows: Which of the layer's outputs they give.
            block_size: That of the `factor` to use.
        """
        gram = self.gram
        if gram is None or (gram.drift is None and gram.output_drift is None):
            return 0.0
        missing = np.zeros_like(weights)
        if gram.drift is not None:
            missing += (weights * self._gain) @ gram.drift.T
        if gram.output_drift is not None:
            missing += gram.output_drift.T[rows]
        _, scaling = self.correlations()
        missing *= scaling
        missing *= scaling / self._gain
        return self.factor(block_size).divide(missing)

    def output_error(self, errors: np.ndarray) -> float:
        """The mean over the input's rows of the squared error that these errors of the weights leave in the output."""
        errors = errors * self._gain
        if self.gram is None:
            return float(np.sum(errors**2, axis=0) @ self._energy)
        return float(np.sum(errors @ self.gram.gram * errors, dtype=np.float64)) / max(self.gram.count, 1)
