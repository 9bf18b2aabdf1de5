"""`GramStats`: the Gram matrix of a layer's input, from which the solver takes its Hessian."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class GramStats:
    """Sums over the rows X of a layer's input. Adding two merges them.

    Args:
        count: The number of rows.
        gram: X'X, of shape (inputs, inputs).
        drift: X'E, where E is the error that the layers already quantized leave in X. The weights can undo some of it.
        output_drift: The same for any further error that is added to the layer's output, of shape (inputs, outputs).
    """

    count: int
    gram: np.ndarray
    drift: np.ndarray | None = None
    output_drift: np.ndarray | None = None

    @classmethod
    def of(cls, rows: np.ndarray, error: np.ndarray | None = None, output_error: np.ndarray | None = None) -> GramStats:
        """The sums over some rows. A row is left out if it, or an error of it, holds NaN or infinity.

        Args:
            rows: X, of shape (rows, inputs).
            error: The error in X, of the same shape.
            output_error: The error added to the output, of shape (rows, outputs).
        """
        given = [part for part in (rows, error, output_error) if part is not None]
        is_finite = np.all([np.isfinite(part.sum(axis=1)) for part in given], axis=0)
        kept = slice(None) if is_finite.all() else is_finite  # a slice copies nothing
        rows = rows[kept]
        drift = None if error is None else rows.T @ error[kept]
        output_drift = None if output_error is None else rows.T @ output_error[kept]
        return cls(len(rows), rows.T @ rows, drift, output_drift)

    def __add__(self, other: GramStats) -> GramStats:
        return GramStats(
            self.count + other.count,
            self.gram + other.gram,
            _sum_if_both(self.drift, other.drift),
            _sum_if_both(self.output_drift, other.output_drift),
        )


def _sum_if_both(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    return None if first is None or second is None else first + second
