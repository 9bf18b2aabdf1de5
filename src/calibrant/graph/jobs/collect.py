"""Collects statistics from data: on threads here, or on an executor's workers."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, cast

from calibrant.backends.model import BatchObserver, Model, Tracer
from calibrant.core.network.graph import Network
from calibrant.core.stats import Collector, Statistics
from calibrant.core.stats.channels import DEFAULT_ROWS
from calibrant.data import Batch, Data, batches, with_absolute_paths
from calibrant.data.drawing import Draw, drawn_positions
from calibrant.data.split import Splitter
from calibrant.errors import CalibrantError
from calibrant.graph.gradients.probe import Prober
from calibrant.graph.jobs.checkpoint import Checkpoint
from calibrant.graph.jobs.workers import Shard, connected, spread, worker_count
from calibrant.graph.planning.needs import Needs
from calibrant.support.memory import release_memory
from calibrant.support.parallel import default_threads, parallel_map, thread_pool
from calibrant.support.progress import track

# More and smaller tasks even out the workers' loads, and cost more statistics to send back.
_SHARDS_PER_WORKER = 3
_BATCHES_PER_TASK = 8


@dataclass(frozen=True)
class Compute:
    """Where batches are observed: on `workers` threads here, or by an executor."""

    workers: int | None = None
    executor: Any = None

    def __post_init__(self) -> None:
        if self.workers is not None and (type(self.workers) is not int or self.workers < 1):
            raise CalibrantError(f"workers must be a whole number of at least 1, not {self.workers!r}.")


def collect(
    model: Model[Any],
    data: Data,
    needs: Needs,
    compute: Compute,
    *,
    rows: int = DEFAULT_ROWS,
    checkpoint: Checkpoint | None = None,
    splitter: Splitter | None = None,
    shard: tuple[int, int] = (1, 1),
    prober: Prober | None = None,
) -> Statistics:
    """Statistics of the batches in `shard` that the splitter passes on. The model's inputs are always counted.

    With a `prober` they also hold the estimate of sensitivity, for which the model's observer must be a `Tracer`.
    """
    network = model.network
    needs = replace(needs, tensors=needs.tensors | network.floats.intersection(_always_counted(network)))
    checkpoint = checkpoint or Checkpoint()
    collector = checkpoint.start(network.fingerprint, rows)
    done = {record.position: record.digest for record in collector.statistics().batches}
    work = _Work(model, data, checkpoint, splitter or Splitter(), shard, done, _Probes(prober) if prober else None)

    with connected(compute.executor) as executor, model.observer(needs) as observer:
        if executor is None:
            _observe_here(observer, work.stream(), collector, checkpoint, compute.workers or default_threads())
        else:
            _observe_there(executor, observer, work, collector, compute.workers or worker_count(executor))
    del observer  # its sessions hold a copy of the weights
    release_memory()
    if work.probes:
        with model.observer(Needs(frozenset())) as tracer:
            work.probes.read(cast(Tracer, tracer), collector)
        del tracer
        release_memory()
    return collector.statistics()


def _always_counted(network: Network) -> Iterator[str]:
    """The inputs. With several signatures also their outputs, whose statistics show which of them got data."""
    yield from network.inputs
    if network.signatures:
        yield from network.returned


class _Probes:
    """The batches that sensitivity is estimated on: a draw from all of the data, of which a shard has its own part."""

    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._drawn: Draw[Batch] = Draw()
        self._length = 0  # of all the data, in batches

    def count(self, position: int) -> None:
        """Note that the data has this position, in whichever shard."""
        self._length = position + 1

    def wants(self, position: int) -> bool:
        return self._drawn.wants(position)

    def offer(self, batch: Batch) -> None:
        if self.wants(batch.record.position) and not batch.signature:
            self._drawn.offer(batch.record.position, self._prober.sample_of(batch), 1 / self._prober.count)

    def read(self, tracer: Tracer, collector: Collector) -> None:
        def probe(batch: Batch) -> None:
            trace = (lambda *_: tracer.trace_in_stream(batch)) if batch.passage else tracer.trace
            for key, reading in self._prober.readings(batch, trace).items():
                collector.add_sensitivity(batch.record, key, reading)

        chosen = drawn_positions(self._prober.count, among=self._length)
        own = [batch for batch in self._drawn.items if batch.record.position in chosen]
        with thread_pool(min(self._prober.threads, default_threads())):
            parallel_map(probe, own, "Estimating sensitivity")


@dataclass(frozen=True)
class _Work:
    """The batches that are still to be observed, in the three forms that they can be handed out in."""

    model: Model[Any]
    data: Data
    checkpoint: Checkpoint
    splitter: Splitter
    shard: tuple[int, int]
    done: dict[int, int]  # the digests of the batches that an earlier run counted, by position
    probes: _Probes | None

    def stream(self) -> Iterator[Batch]:
        return self._read(self._is_in_shard)

    def chunks(self) -> Iterator[list[Batch]]:
        stream = self.stream()
        while chunk := list(islice(stream, _BATCHES_PER_TASK)):
            yield chunk

    def shards(self, most: int) -> list[Shard]:
        """Positions for workers to read themselves. Only what the checkpoint or the splitter must see is read here."""
        positions: set[int] = set()

        def is_needed_here(position: int) -> bool:
            if not self._is_in_shard(position):
                return False
            positions.add(position)
            is_probed = self.probes is not None and self.probes.wants(position)
            return self.splitter.must_see(position) or position in self.done or is_probed

        for _ in self._read(is_needed_here):
            pass
        held_out = {batch.record.position for batch in self.splitter.split().held_out}
        left = sorted(positions - self.done.keys() - held_out)
        files = with_absolute_paths(self.data)
        count = min(most, len(left))
        return [Shard(files, self.model.inputs, frozenset(left[index::count])) for index in range(count)]

    def _is_in_shard(self, position: int) -> bool:
        index, count = self.shard
        return position % count == index - 1

    def _read(self, wanted: Callable[[int], bool]) -> Iterator[Batch]:
        def is_wanted(position: int) -> bool:
            if self.probes:
                self.probes.count(position)
            return wanted(position)

        for_calibration = self.splitter.sift(batches(self.data, self.model.inputs, is_wanted))
        return self.checkpoint.remaining(map(self._noted, for_calibration), self.done)

    def _noted(self, batch: Batch) -> Batch:
        if self.probes:
            self.probes.offer(batch)
        return batch


def _observe_there(executor: Any, observer: BatchObserver, work: _Work, collector: Collector, workers: int) -> None:
    tasks = work.shards(_SHARDS_PER_WORKER * workers) if work.data.is_path else work.chunks()
    empty = Statistics(fingerprint=work.model.network.fingerprint, rows=collector.rows)
    with closing(spread(executor, observer, empty, tasks)) as parts:
        _absorb(track(parts, "Observing shards"), collector, work.checkpoint)


def _absorb(parts: Iterable[Statistics], collector: Collector, checkpoint: Checkpoint) -> None:
    half_absorbed = False  # the statistics must then not be saved
    try:
        for part in parts:
            half_absorbed = True
            collector.absorb(part)
            half_absorbed = False
            if checkpoint.due:
                checkpoint.save(collector.statistics())
    except KeyboardInterrupt:
        if not half_absorbed:
            checkpoint.save(collector.statistics())
        raise


def _observe_here(
    observer: BatchObserver, stream: Iterable[Batch], collector: Collector, checkpoint: Checkpoint, threads: int
) -> None:
    half_counted: set[int] = set()  # while there is such a batch, the statistics must not be saved
    running: deque[Future[None]] = deque()

    def observe(batch: Batch) -> None:
        half_counted.add(batch.record.position)
        observer.observe(batch, collector)
        collector.finish_batch(batch.record)
        half_counted.discard(batch.record.position)

    def wait_until_at_most(count: int) -> None:
        while len(running) > count:
            running.popleft().result()

    pool = ThreadPoolExecutor(threads)
    try:
        for batch in track(stream, "Observing batches"):
            running.append(pool.submit(observe, batch))
            wait_until_at_most(threads)
            if checkpoint.due:
                wait_until_at_most(0)
                checkpoint.save(collector.statistics())
        wait_until_at_most(0)
    except KeyboardInterrupt:
        pool.shutdown(cancel_futures=True)
        if not half_counted:
            checkpoint.save(collector.statistics())
        raise
    finally:
        pool.shutdown(cancel_futures=True)
