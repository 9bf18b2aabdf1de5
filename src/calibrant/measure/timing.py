"""Latency of several models on one batch, taken in turns so that noise hits all alike."""

import statistics
import time
from collections.abc import Callable, Sequence

_SECONDS = 1.0
_FEWEST_TURNS, _MOST_TURNS = 3, 30


def median_milliseconds(runs: Sequence[Callable[[], object]]) -> list[float]:
    """The models must have run once before."""
    times: list[list[float]] = [[] for _ in runs]
    end = time.perf_counter() + _SECONDS
    while len(times[0]) < _FEWEST_TURNS or (time.perf_counter() < end and len(times[0]) < _MOST_TURNS):
        for run, taken in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            taken.append(time.perf_counter() - start)
    return [1000 * statistics.median(taken) for taken in times]
