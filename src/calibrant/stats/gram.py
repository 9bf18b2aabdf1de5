"""`GramStats`: the second moments of a layer's input, which low-bit rounding needs in full."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class GramStats:
    """Sums over rows; adding two merges them.

    `gram` is X'X. Where earlier layers are already quantized, `drift` is X'E for the error E that they leave in X, and
    `output_drift` the same for any further error that is added to the layer's output. The weights can undo some.
    """

    count: int
    gram: np.ndarray
    drift: np.ndarray | None = None
    output_drift: np.ndarray | None = None

    @classmethod
    def of(cls, rows: np.ndarray, error: np.ndarray | None = None, output_error: np.ndarray | None = None) -> GramStats:
        parts = [rows, error, output_error]
        usable = np.all([np.isfinite(part.sum(axis=1)) for part in parts if part is not None], axis=0)
        if not usable.all():
            return cls.of(rows[usable], *(None if part is None else part[usable] for part in parts[1:]))
        return cls(len(rows), rows.T @ rows, *(None if part is None else rows.T @ part for part in parts[1:]))

    def __add__(self, other: GramStats) -> GramStats:
        pairs = (self.drift, other.drift), (self.output_drift, other.output_drift)
        drifts = (None if ours is None or theirs is None else ours + theirs for ours, theirs in pairs)
        return GramStats(self.count + other.count, self.gram + other.gram, *drifts)
