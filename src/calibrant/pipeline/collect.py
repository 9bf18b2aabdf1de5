"""Collects statistics from data: on threads here, or on an executor's workers."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, cast

from calibrant.backends.model import Model, Observer, Tracer
from calibrant.data import Batch, Data, batches, with_absolute_paths
from calibrant.errors import CalibrantError
from calibrant.parallel import default_threads, parallel_map
from calibrant.pipeline.checkpoint import Checkpoint
from calibrant.pipeline.split import Splitter
from calibrant.pipeline.workers import Shard, connected, spread, worker_count
from calibrant.planning.needs import Needs
from calibrant.progress import track
from calibrant.sensitivity.probe import Prober
from calibrant.stats import Collector, Statistics
from calibrant.stats.channels import DEFAULT_ROWS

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
    needs = replace(needs, tensors=needs.tensors | network.floats.intersection(network.inputs))
    checkpoint = checkpoint or Checkpoint()
    collector = checkpoint.start(network.fingerprint, rows)
    done = {record.position: record.digest for record in collector.statistics().batches}
    work = _Work(model, data, checkpoint, splitter or Splitter(), shard, done, prober)

    with connected(compute.executor) as executor, model.observer(needs) as observer:
        if executor is None:
            _observe_here(observer, work.stream(), collector, checkpoint, compute.workers or default_threads())
        else:
            _observe_there(executor, observer, work, collector, compute.workers or worker_count(executor))
        if prober:
            _probe(prober, work.probed, cast(Tracer, observer), collector)
    return collector.statistics()


@dataclass(frozen=True)
class _Work:
    """The batches that are still to be observed, in the three forms that they can be handed out in."""

    model: Model[Any]
    data: Data
    checkpoint: Checkpoint
    splitter: Splitter
    shard: tuple[int, int]
    done: dict[int, int]  # the digests of the batches that an earlier run counted, by position
    prober: Prober | None
    probed: list[Batch] = field(default_factory=list)  # the batches read so far that the prober wants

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
            return self.splitter.must_see(position) or position in self.done or self._is_probed(position)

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
        for_calibration = self.splitter.sift(batches(self.data, self.model.inputs, wanted))
        return self.checkpoint.remaining(map(self._noted, for_calibration), self.done)

    def _noted(self, batch: Batch) -> Batch:
        if self.prober and self._is_probed(batch.record.position):
            self.probed.append(self.prober.sample_of(batch))
        return batch

    def _is_probed(self, position: int) -> bool:
        return self.prober is not None and self.prober.wants(position)


def _probe(prober: Prober, batches: Sequence[Batch], tracer: Tracer, collector: Collector) -> None:
    def probe(batch: Batch) -> None:
        for key, reading in prober.readings(batch, tracer.trace).items():
            collector.add_sensitivity(batch.record, key, reading)

    parallel_map(probe, batches, "Estimating sensitivity")


def _observe_there(executor: Any, observer: Observer, work: _Work, collector: Collector, workers: int) -> None:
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
    observer: Observer, stream: Iterable[Batch], collector: Collector, checkpoint: Checkpoint, threads: int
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
