"""`GramStats`: the second moments of a layer's input, which low-bit rounding needs in full."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class GramStats:
    """Sums over rows; adding two merges them.

    `gram` is X'X. Where earlier layers are already quantized, `drift` is X'E for the error E that they leave in this
    layer's output, which its weights can partly undo.
    """

    count: int
    gram: np.ndarray
    drift: np.ndarray | None = None

    @classmethod
    def of(cls, rows: np.ndarray, error: np.ndarray | None = None) -> GramStats:
        usable = np.isfinite(rows).all(axis=1) & (error is None or np.isfinite(error).all(axis=1))
        if not usable.all():
            rows, error = rows[usable], None if error is None else error[usable]
        drift = None if error is None else (rows.T @ error).astype(np.float64)
        return cls(len(rows), (rows.T @ rows).astype(np.float64), drift)

    def __add__(self, other: GramStats) -> GramStats:
        drift = None if self.drift is None or other.drift is None else self.drift + other.drift
        return GramStats(self.count + other.count, self.gram + other.gram, drift)
