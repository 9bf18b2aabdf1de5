"""`Hessian`: what the solver knows of a layer's input, as the damped H = X'X of its rows X."""

from __future__ import annotations

from threading import Lock

import numpy as np

from calibrant.core.algorithms.damping import STRONG, Damping
from calibrant.core.algorithms.factor import HessianFactor
from calibrant.core.numerics.arrays import Array, beside, cast, product, tiles, to_numpy, zeros_beside
from calibrant.core.stats import GramStats
from calibrant.errors import CalibrantError
from calibrant.support.parallel import parallel_map

_ROWS_AT_ONCE = 512  # of H, on one thread


class Hessian:
    """The Hessian of one input, shared by the layers that read it. It is factored on first use.

    Args:
        observed: The sums over the input's rows, or only the mean square of each channel.
        gain: A factor for each channel, by which the input will be multiplied.
        damping: How far to distrust the sums.

    Attributes:
        gram: Those sums, if they were given.
        importance: The diagonal of H.
    """

    def __init__(
        self, observed: GramStats | np.ndarray, gain: np.ndarray | None = None, damping: Damping = STRONG
    ) -> None:
        self.gram: GramStats | None = None
        if isinstance(observed, GramStats):
            self.gram = observed
            count = max(observed.count, 1)
            self._energy = to_numpy(observed.gram.diagonal()).astype(np.float64) / count
        else:
            self._energy = observed.astype(np.float64)
        if not np.isfinite(self._energy).all():
            raise CalibrantError("The squares of a layer's input overflow float32. Check the scale of the data.")

        self._gain = np.ones(len(self._energy), np.float32) if gain is None else gain
        diagonal = damping.diagonal(self._energy, self.gram.count if self.gram else None) * self._gain**2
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

    def rows(self, columns: np.ndarray) -> Array:
        """The rows of H that belong to these columns. All of it would take as much memory again as the sums."""
        assert self.gram
        sums = self.gram.gram
        scaling = beside(sums, self._scaling)
        indices = beside(sums, columns)
        rows = cast(sums[indices], np.float32)
        rows *= scaling
        rows *= scaling[indices, None]
        rows[beside(sums, np.arange(len(columns))), indices] = beside(sums, self.importance[columns])
        return rows

    def factor(self, block_size: int) -> HessianFactor:
        """H as L D L', with the columns in the order of `blocks`. Only the latest is kept, to save memory."""
        block_size = min(block_size, len(self.importance))
        with self._lock:
            if block_size not in self._factors:
                self._factors.clear()
                self._factors[block_size] = self._factor_in(np.concatenate(self.blocks(block_size)))
            return self._factors[block_size]

    def _factor_in(self, order: np.ndarray) -> HessianFactor:
        like = self.rows(order[:1])
        hessian = zeros_beside(like, 1, len(order), len(order))

        def fill(tile: slice) -> None:
            hessian[0, tile, : tile.stop] = self.rows(order[tile])[:, beside(like, order[: tile.stop])]

        parallel_map(fill, tiles(like, len(order), _ROWS_AT_ONCE))
        return HessianFactor.of_sorted(hessian, order)

    @property
    def _scaling(self) -> np.ndarray:
        """The s for which H_jk = s_j (X'X)_jk s_k off the diagonal."""
        assert self.gram
        return (self._gain / np.sqrt(self._unit * max(self.gram.count, 1))).astype(np.float32)

    def in_own_units(self, rows: Array) -> Array:
        """Rows of the input, scaled as they are summed in H."""
        return rows * beside(rows, self._scaling)

    @property
    def has_drift(self) -> bool:
        """Whether the error that earlier layers left is known."""
        return self.gram is not None and (self.gram.drift is not None or self.gram.output_drift is not None)

    def correction(self, weights: Array, rows: slice | Array, block_size: int) -> Array | float:
        """The change of some rows of a weight that brings their output closest to the float model's.

        If the layer reads X where the float model has X + E, and its output is added to a tensor that lacks R, this is
        (W E'X + R'X) H^-1, as in Arai and Ichikawa 2025, "Quantization Error Propagation", with R added.

        Args:
            weights: Those rows, for the input times the gain.
            rows: Which of the layer's outputs they give.
            block_size: That of the `factor` to use.
        """
        if self.gram is None or not self.has_drift:
            return 0.0
        missing = zeros_beside(weights, *weights.shape)
        if self.gram.drift is not None:
            missing += product(self.without_gain(weights), self.gram.drift.T)
        if self.gram.output_drift is not None:
            missing += self.gram.output_drift.T[rows]
        missing *= beside(weights, self._scaling)
        missing *= beside(weights, self._scaling / self._gain)
        return self.factor(block_size).divide(missing)

    def without_gain(self, weights: Array) -> Array:
        """Weights for the input times the gain, as those for the input itself."""
        return weights * beside(weights, self._gain)

    def output_error(self, errors: Array) -> float:
        """The mean over the input's rows of the squared error that these errors of the weights leave in the output."""
        errors = self.without_gain(errors)
        if self.gram is None:
            return float(to_numpy((errors**2).sum(axis=0)) @ self._energy)
        by_row = to_numpy((product(errors, self.gram.gram) * errors).sum(axis=1))
        return float(by_row.sum(dtype=np.float64)) / max(self.gram.count, 1)
