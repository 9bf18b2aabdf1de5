"""Spreads batches over an executor's workers, or a Dask cluster's. They return only statistics.

The model is large, so it does not travel with every task. The first task for each worker carries it, and the worker
keeps it. An executor may still hand a task to a worker that has none; that task comes back, and goes out with it.
"""

from __future__ import annotations

import pickle
import threading
import uuid
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from calibrant.backends.model import BatchObserver
from calibrant.core.stats import Collector, Statistics
from calibrant.data import Batch, Data, InputSpec, batches
from calibrant.errors import CalibrantError, import_extra, warn
from calibrant.support.parallel import default_threads

_CONNECT_SECONDS = 10
_TASKS_IN_FLIGHT_PER_WORKER = 2  # one runs and one waits; more would only hold more batches in memory

# In each worker's process: the observer of the latest run, by that run's id.
_observers: dict[str, BatchObserver] = {}
_observers_lock = threading.Lock()


@dataclass(frozen=True)
class Shard:
    """Positions in files that the worker reads for itself."""

    data: Data
    specs: Sequence[InputSpec]
    positions: frozenset[int]

    def __iter__(self) -> Iterator[Batch]:
        return batches(self.data, self.specs, self.positions.__contains__, stop=max(self.positions) + 1)


class WorkerTask:
    """What is sent to a worker. It is no dataclass, since Dask would search one for tasks of its own."""

    def __init__(self, run: str, empty: Statistics, batches: Iterable[Batch], pickled_observer: bytes | None) -> None:
        self.run = run
        self.empty = empty
        self.batches = batches
        self.pickled_observer = pickled_observer


def worker_count(executor: Any) -> int:
    if _is_dask_client(executor):
        return max(sum(executor.nthreads().values()), 1)
    # The standard library's executors have no public way to tell their size.
    return getattr(executor, "_max_workers", None) or default_threads()


@contextmanager
def connected(executor: Any) -> Iterator[Any]:
    """The executor itself, or a client for the Dask scheduler at this address."""
    if isinstance(executor, str):
        with _dask_client(executor) as client:
            yield client
    elif executor is None or hasattr(executor, "submit"):
        yield executor
    else:
        raise CalibrantError(f"executor must be an Executor, a Dask client or a scheduler's address, not {executor!r}.")


def spread(
    executor: Any, observer: BatchObserver, empty: Statistics, parts: Iterable[Iterable[Batch]]
) -> Generator[Statistics, None, None]:
    """The statistics of each part. `empty` has the fingerprint and the number of rows that they are to have."""
    workers = worker_count(executor)
    dispatcher = _Dispatcher(executor, observer, empty)
    try:
        for index, part in enumerate(parts):
            dispatcher.submit(part, with_model=index < workers)
            yield from dispatcher.results(leave_running=_TASKS_IN_FLIGHT_PER_WORKER * workers - 1)
        yield from dispatcher.results(leave_running=0)
    finally:
        dispatcher.close()


class _Dispatcher:
    """The tasks of one run that are under way, oldest first."""

    def __init__(self, executor: Any, observer: BatchObserver, empty: Statistics) -> None:
        self._executor = executor
        self._pickled_observer = pickle.dumps(observer)
        self._empty = empty
        self._run = uuid.uuid4().hex
        self._running: deque[tuple[Iterable[Batch], Future[Statistics | None]]] = deque()
        self._pool_is_broken = False

    def submit(self, part: Iterable[Batch], with_model: bool) -> None:
        # Dask would otherwise hash each task's batches, to recognize one that it has seen.
        options = {"pure": False} if _is_dask_client(self._executor) else {}
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                future = self._executor.submit(_observe, self._task(part, with_model), **options)
        except BrokenExecutor as error:
            future = Future()
            future.set_exception(error)
        self._running.append((part, future))

    def results(self, leave_running: int) -> Iterator[Statistics]:
        while len(self._running) > leave_running:
            part, future = self._running.popleft()
            try:
                stats = future.result()
            except BrokenExecutor:
                stats = self._observe_here(part)
            if stats is None:
                self.submit(part, with_model=True)
            else:
                yield stats

    def close(self) -> None:
        _observers.pop(self._run, None)  # it is in this process if the workers are threads
        for _, future in self._running:
            future.cancel()

    def _observe_here(self, part: Iterable[Batch]) -> Statistics | None:
        if not self._pool_is_broken:
            warn("A worker died and took its pool with it, so the remaining batches are observed here.")
            self._pool_is_broken = True
        return _observe(self._task(part, with_model=True))

    def _task(self, part: Iterable[Batch], with_model: bool) -> WorkerTask:
        return WorkerTask(self._run, self._empty, part, self._pickled_observer if with_model else None)


def _observe(task: WorkerTask) -> Statistics | None:
    """Runs on a worker. None says that it lacks the model."""
    with _observers_lock:
        if task.run not in _observers:
            if task.pickled_observer is None:
                return None
            _observers.clear()
            _observers[task.run] = pickle.loads(task.pickled_observer)
        observer = _observers[task.run]
    collector = Collector(task.empty.fingerprint, task.empty.rows)
    for batch in task.batches:
        observer.observe(batch, collector)
        collector.finish_batch(batch.record)
    return collector.statistics()


def _is_dask_client(executor: Any) -> bool:
    return hasattr(executor, "nthreads")


def _dask_client(address: str) -> Any:
    distributed = import_extra("distributed", "cluster")
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise CalibrantError(
            f"No Dask scheduler answers at {address} ({error}). Start one with `dask scheduler`."
        ) from error
    if not client.nthreads():
        warn(f"The scheduler at {address} has no workers yet; waiting. Start some with `dask worker {address}`.")
    return client
