"""Where a quantized model's error comes from, as a backend found it."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from calibrant.core.network.graph import Network
from calibrant.core.numerics import Grid
from calibrant.core.stats import ActivationStats
from calibrant.evaluate.metrics import Error

MASK = 9.9e3  # just inside -1e4, the smallest mask that attention commonly adds


@dataclass(eq=False)
class Step:
    """A weighted layer, or another operator whose output gets quantized."""

    tensor: str
    node: str
    op: str
    weighted: bool
    reads: list[str]  # the quantized tensors that it reads
    own: Error = field(default_factory=Error)  # what is left when all earlier steps get the float model's values
    accumulated: Error = field(default_factory=Error)  # what the running model has there


@dataclass(eq=False)
class QuantizedTensor:
    """An activation's values, summed over batches, and the error of rounding it alone."""

    name: str
    grid: Grid
    stats: ActivationStats = field(default_factory=ActivationStats)
    error: Error = field(default_factory=Error)
    clipped: int = 0

    @property
    def holds_masks(self) -> bool:
        return self.stats.inf_count > 0 or self.stats.min_val < -1e30 or self.stats.without_masks() is not self.stats

    def add(self, values: np.ndarray) -> None:
        self.stats.update(values)
        with np.errstate(invalid="ignore", over="ignore"):
            snapped = self.grid.snap(values)
        self.error.add(values, snapped, MASK if self.holds_masks else np.inf)
        low, high = self.grid.range
        half_step = self.grid.scale / 2
        self.clipped += int(np.count_nonzero((values < low - half_step) | (values > high + half_step)))


@dataclass(frozen=True)
class Analysis:
    steps: list[Step]  # in the order of the model
    tensors: list[QuantizedTensor]
    samples: int
    network: Network | None = None  # the float model
