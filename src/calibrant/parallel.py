"""Spreads independent array work over the cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from calibrant.progress import track

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 8  # each holds a batch's activations, or a layer's weights


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_THREADS)


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


def one_blas_thread() -> AbstractContextManager[object]:
    """So that results do not depend on the number of cores."""
    return _controller().limit(limits=1, user_api="blas")


def parallel_map(function: Callable[[T], R], items: Sequence[T], step: str | None = None) -> list[R]:
    pool = ThreadPoolExecutor(default_threads())
    try:
        with one_blas_thread():
            results = pool.map(function, items)
            return list(track(results, step, len(items)) if step else results)
    finally:
        pool.shutdown(cancel_futures=True)
