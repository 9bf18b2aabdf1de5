"""Spreads independent array work over the cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from calibrant.support.progress import track

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 8  # more would cost memory: each holds a batch's activations, or a layer's weights


def default_threads() -> int:
    """One thread for each core that this process may use, up to a limit."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):  # only Linux has it
        cores = len(os.sched_getaffinity(0))
    return min(cores, _MOST_THREADS)


@cache
def _controller() -> ThreadpoolController:
    """Made once, since it searches all loaded libraries."""
    return ThreadpoolController()


def one_blas_thread() -> AbstractContextManager[object]:
    """A context in which BLAS uses one thread, so that sums do not depend on the number of cores."""
    return _controller().limit(limits=1, user_api="blas")


def parallel_map(function: Callable[[T], R], items: Sequence[T], step: str | None = None) -> list[R]:
    """The function's result for each item, in order. After an error or an interrupt, no more items are started.

    Args:
        function: Runs on several threads at once, so it should spend its time in code that releases the GIL.
        items: What to call it with.
        step: A name under which to report progress.
    """
    pool = ThreadPoolExecutor(default_threads())
    try:
        with one_blas_thread():
            results = pool.map(function, items)
            if step:
                results = track(results, step, len(items))
            return list(results)
    finally:
        pool.shutdown(cancel_futures=True)
