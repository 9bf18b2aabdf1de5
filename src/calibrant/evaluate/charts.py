"""The geometry of the report's charts, in percent of their width and height."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.evaluate.analysis import QuantizedTensor, Step

_BARS = 60
_HIGHEST_DB = 60
_LOWEST_DB = -20
_TICK_DB = 10


@dataclass(frozen=True)
class DepthChart:
    """Each step's SQNR, from the model's input to its output."""

    ticks: Sequence[tuple[int, float]]  # decibels, and their distance from the top
    line: str  # the accumulated error, as the points of an SVG polyline
    points: Sequence[tuple[Step, float, float]]  # each step, and where its own error is drawn


@dataclass(frozen=True)
class HistogramChart:
    bars: int
    path: str  # their outline, as an SVG path
    start: float  # of the grid's range
    width: float


def depth_chart(steps: Sequence[Step]) -> DepthChart | None:
    if not steps:
        return None
    decibels = np.clip([(step.own.sqnr_db, step.accumulated.sqnr_db) for step in steps], _LOWEST_DB, _HIGHEST_DB)
    bottom = min(math.floor(decibels.min() / _TICK_DB) * _TICK_DB, 0)
    top = max(math.ceil(decibels.max() / _TICK_DB) * _TICK_DB, bottom + _TICK_DB)
    own, accumulated = np.round(100 * (top - decibels) / (top - bottom), 2).T
    across = np.round(100 * (np.arange(len(steps)) + 0.5) / len(steps), 2)
    return DepthChart(
        ticks=[(tick, 100 * (top - tick) / (top - bottom)) for tick in range(bottom, top + 1, _TICK_DB)],
        line=" ".join(f"{x},{y}" for x, y in zip(across, accumulated, strict=True)),
        points=list(zip(steps, across, own, strict=True)),
    )


def histogram_chart(tensor: QuantizedTensor) -> HistogramChart:
    """Counts are on a log scale, since the rare values decide a range."""
    low, high = tensor.grid.range
    left = min(low, tensor.stats.min_val)
    right = max(high, tensor.stats.max_val)
    values, counts = np.array(tensor.stats.histogram).T
    heights = np.log1p(np.histogram(values, _BARS, (left, right), weights=counts)[0])
    tops = np.round(100 - 100 * heights / heights.max()).astype(int)
    return HistogramChart(
        bars=_BARS,
        path="M0 100" + "".join(f"V{top}h1" for top in tops) + "V100z",
        start=round(100 * (low - left) / (right - left), 1),
        width=round(100 * (high - low) / (right - left), 1),
    )
