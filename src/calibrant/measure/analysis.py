"""Where a quantized model's error comes from, as a backend found it."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from calibrant.measure.metrics import Error
from calibrant.numerics import Grid
from calibrant.stats import ActivationStats

MASK = 9.9e3


@dataclass(eq=False)
class Step:
    """A weighted layer, or another operator whose output gets quantized."""

    tensor: str
    node: str
    op: str
    weighted: bool
    reads: list[str]  # the quantized tensors that it reads
    own: Error = field(default_factory=Error)
    accumulated: Error = field(default_factory=Error)


@dataclass(eq=False)
class QuantizedTensor:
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
        self.clipped += int(
            np.count_nonzero((values < low - self.grid.scale / 2) | (values > high + self.grid.scale / 2))
        )


@dataclass(frozen=True)
class Analysis:
    steps: list[Step]
    tensors: list[QuantizedTensor]
    samples: int
