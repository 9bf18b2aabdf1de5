"""Times the float model and the quantized one in turns, so that other work on the machine slows both alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

# More turns give a steadier figure, and a longer wait.
_SECONDS = 0.5
_FEWEST_TURNS = 5
_MOST_TURNS = 30
_MOST_SECONDS = 2.5  # a slow model gets fewer turns, each of which spans more of the machine's noise
_NOISY = 1.25  # the ratio of the speedup's quartiles from which no single figure is given


class TimedCall(StrEnum):
    """What one timed call does."""

    BATCH = "batch"
    PROMPT = "prompt"
    TOKEN = "token"  # one more, with the prompt in the cache


@dataclass(frozen=True)
class Latency:
    """Median times, and the quartiles of the speedup over the turns."""

    work: TimedCall
    float_ms: float
    quantized_ms: float
    lowest_speedup: float
    highest_speedup: float

    @property
    def speedup(self) -> float:
        return self.float_ms / self.quantized_ms

    @property
    def is_noisy(self) -> bool:
        return self.highest_speedup > _NOISY * self.lowest_speedup


def latency_of(work: TimedCall, float_seconds: Sequence[float], quantized_seconds: Sequence[float]) -> Latency:
    """From the times of each turn."""
    float_ms = 1000 * float(np.median(float_seconds))
    quantized_ms = 1000 * float(np.median(quantized_seconds))
    speedups = np.percentile(np.divide(float_seconds, quantized_seconds), [25, 75]).tolist()
    speedups.append(float_ms / quantized_ms)
    return Latency(work, float_ms, quantized_ms, min(speedups), max(speedups))


def time_in_turns(work: TimedCall, run_float: Callable[[], object], run_quantized: Callable[[], object]) -> Latency:
    """Time the two models alternately. Both must have run once before."""
    float_seconds: list[float] = []
    quantized_seconds: list[float] = []
    for turns in range(1, _MOST_TURNS + 1):
        float_seconds.append(_seconds(run_float))
        quantized_seconds.append(_seconds(run_quantized))
        spent = sum(float_seconds) + sum(quantized_seconds)
        has_enough = turns >= _FEWEST_TURNS and spent > _SECONDS
        if has_enough or spent + spent / turns > _MOST_SECONDS:
            break
    return latency_of(work, float_seconds, quantized_seconds)


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
