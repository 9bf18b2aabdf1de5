"""The geometry of the report's charts, in percent of their width and height."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calibrant.measure.analysis import QuantizedTensor, Step

_BARS = 60
_HIGHEST_DB, _LOWEST_DB, _TICK_DB = 60, -20, 10


def depth_chart(steps: Sequence[Step]) -> dict[str, Any] | None:
    if not steps:
        return None
    values = np.clip([(step.own.sqnr_db, step.accumulated.sqnr_db) for step in steps], _LOWEST_DB, _HIGHEST_DB)
    bottom = int(min(values.min() // _TICK_DB * _TICK_DB, 0))
    top = int(max(-(-values.max() // _TICK_DB) * _TICK_DB, bottom + _TICK_DB))
    heights = np.round(100 * (top - values) / (top - bottom), 2)
    across = np.round(100 * (np.arange(len(steps)) + 0.5) / len(steps), 2)
    return {
        "ticks": [(tick, 100 * (top - tick) / (top - bottom)) for tick in range(bottom, top + 1, _TICK_DB)],
        "line": " ".join(f"{x},{y}" for x, y in zip(across, heights[:, 1], strict=True)),
        "points": list(zip(steps, across, heights[:, 0], strict=True)),
    }


def histogram_chart(tensor: QuantizedTensor) -> dict[str, Any]:
    """Counts are on a log scale, since the rare values decide a range."""
    (low, high), stats = tensor.grid.range, tensor.stats
    left, right = min(low, stats.min_val), max(high, stats.max_val)
    values, counts = np.array(stats.histogram).T
    bars = np.log1p(np.histogram(values, _BARS, (left, right), weights=counts)[0])
    tops = np.round(100 - 100 * bars / bars.max()).astype(int)
    return {
        "bars": _BARS,
        "path": "M0 100" + "".join(f"V{top}h1" for top in tops) + "V100z",
        "start": round(100 * (low - left) / (right - left), 1),
        "width": round(100 * (high - low) / (right - left), 1),
    }
