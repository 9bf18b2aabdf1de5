"""Spreads independent array work over the cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import threadpool_limits

from calibrant.progress import track

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 8  # each holds a batch's activations, or a layer's weights


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_THREADS)


def parallel_map(function: Callable[[T], R], items: Sequence[T], step: str) -> list[R]:
    """Each call gets one BLAS thread, so that results do not depend on the number of cores."""
    pool = ThreadPoolExecutor(default_threads())
    try:
        with threadpool_limits(1, "blas"):
            return list(track(pool.map(function, items), step, len(items)))
    finally:
        pool.shutdown(cancel_futures=True)
