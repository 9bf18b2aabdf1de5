"""Spreads batches over an executor's workers, or a Dask cluster's. They return only statistics."""

from __future__ import annotations

import pickle
import threading
import uuid
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from calibrant.backends.model import Observer
from calibrant.data import Batch, Data, InputSpec, batches
from calibrant.errors import CalibrantError, import_extra, warn
from calibrant.parallel import default_threads
from calibrant.stats import Collector, Statistics

_CONNECT_SECONDS = 10
_observers: dict[str, Observer] = {}  # in each worker, that of the latest run
_building = threading.Lock()


@dataclass(frozen=True)
class Shard:
    """Positions in files that the worker reads for itself."""

    data: Data
    specs: Sequence[InputSpec]
    positions: frozenset[int]

    def __iter__(self) -> Iterator[Batch]:
        return batches(replace(self.data, max_batches=max(self.positions) + 1), self.specs, self.positions.__contains__)


def worker_count(executor: Any) -> int:
    if hasattr(executor, "nthreads"):
        return max(sum(executor.nthreads().values()), 1)
    return getattr(executor, "_max_workers", None) or default_threads()


@contextmanager
def connected(executor: Any) -> Iterator[Any]:
    """The executor itself, or a client for the Dask scheduler at this address."""
    if not isinstance(executor, str):
        if executor is not None and not hasattr(executor, "submit"):
            raise CalibrantError(
                f"executor must be an Executor, a Dask client or a scheduler's address, not {executor!r}."
            )
        yield executor
        return
    distributed = import_extra("distributed", "cluster")
    try:
        client = distributed.Client(executor, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise CalibrantError(
            f"No Dask scheduler answers at {executor} ({error}). Start one with `dask scheduler`."
        ) from error
    with client:
        if not client.nthreads():
            warn(f"The scheduler at {executor} has no workers yet; waiting. Start some with `dask worker {executor}`.")
        yield client


def spread(
    executor: Any, observer: Observer, empty: Statistics, tasks: Iterable[Iterable[Batch]]
) -> Iterator[Statistics]:
    """The model goes out with one task for each worker, and again only to a worker that turns out to lack it."""
    run, count = uuid.uuid4().hex, worker_count(executor)
    model = pickle.dumps(observer)
    options = {"pure": False} if hasattr(executor, "nthreads") else {}
    running: deque[tuple[Iterable[Batch], Any]] = deque()
    warned = False

    def submit(task: Iterable[Batch], *with_model: Any) -> None:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                running.append((task, executor.submit(_observe, run, empty, _Opaque(task), *with_model, **options)))
        except BrokenExecutor:
            running.append((task, None))

    def finish_one() -> Iterator[Statistics]:
        nonlocal warned
        task, future = running.popleft()
        try:
            if future is None:
                raise BrokenExecutor
            stats = future.result()
        except BrokenExecutor:
            if not warned:
                warn("A worker died and took its pool with it, so the remaining batches are observed here.")
            stats, warned = _observe(run, empty, _Opaque(task), _Opaque(model)), True
        if stats is None:
            submit(task, _Opaque(model))
        else:
            yield stats

    try:
        for index, task in enumerate(tasks):
            submit(task, _Opaque(model)) if index < count else submit(task)
            while len(running) >= 2 * count:
                yield from finish_one()
        while running:
            yield from finish_one()
    finally:
        _observers.pop(run, None)
        for _, future in running:
            future and future.cancel()


class _Opaque:
    """Keeps Dask from searching a value for tasks of its own."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _observe(run: str, empty: Statistics, task: _Opaque, model: _Opaque | None = None) -> Statistics | None:
    with _building:
        if run not in _observers:
            if model is None:
                return None
            _observers.clear()
            _observers[run] = pickle.loads(model.value)
        observer = _observers[run]
    collector = Collector(empty.fingerprint, empty.rows)
    for batch in task.value:
        observer.observe(batch, collector)
        collector.finish_batch(batch.record)
    return collector.statistics()
