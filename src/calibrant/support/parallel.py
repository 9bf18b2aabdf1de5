"""Spreads independent array work over the cores."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from calibrant.support.progress import track

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 8  # more would cost memory: each holds a batch's activations, or a layer's weights

# Where `parallel_map` runs its items. None stands for the calling thread, as it does within a pool's own threads.
_pool: ContextVar[ThreadPoolExecutor | None] = ContextVar("the pool of threads")


def usable_cores() -> int:
    """The cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):  # only Linux has it
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def default_threads() -> int:
    """One thread for each core, up to a limit."""
    return min(usable_cores(), _MOST_THREADS)


@cache
def _controller() -> ThreadpoolController:
    """Made once, since it searches all loaded libraries."""
    return ThreadpoolController()


def one_blas_thread() -> AbstractContextManager[object]:
    """A context in which BLAS uses one thread, so that sums do not depend on the number of cores."""
    return _controller().limit(limits=1, user_api="blas")


@contextmanager
def thread_pool(threads: int, prepare: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Within this context `parallel_map` has this many threads, each of which first calls `prepare`."""

    def begin_thread() -> None:
        _pool.set(None)
        prepare()

    with ThreadPoolExecutor(threads, initializer=begin_thread) as pool, one_blas_thread():
        token = _pool.set(pool if threads > 1 else None)
        try:
            yield
        finally:
            _pool.reset(token)


def parallel_map(function: Callable[[T], R], items: Sequence[T], step: str | None = None) -> list[R]:
    """The function's result for each item, in order. After an error or an interrupt, no more items are started.

    Args:
        function: Runs on several threads at once, so it should spend its time in code that releases the GIL.
        items: What to call it with.
        step: A name under which to report progress.
    """

    def listed(results: Iterator[R]) -> list[R]:
        return list(track(results, step, len(items)) if step else results)

    try:
        pool = _pool.get()
    except LookupError:
        with thread_pool(default_threads()):
            return parallel_map(function, items, step)
    if pool is None or len(items) == 1:  # a lone item leaves the threads to its own parts
        return listed(map(function, items))
    futures = [pool.submit(function, item) for item in items]
    try:
        return listed(future.result() for future in futures)
    finally:
        wait([future for future in futures if not future.cancel()])


def even_slices(count: int, most: int) -> list[slice]:
    """The fewest slices of equal length, up to `most`, that cover this many items. They do not depend on the cores."""
    length = math.ceil(count / math.ceil(count / most)) if count else 1
    return [slice(start, min(start + length, count)) for start in range(0, count, length)]
