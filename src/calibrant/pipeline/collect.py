"""Collects statistics from data: on threads here, or on an executor's workers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from calibrant.data import Batch, Data, batches
from calibrant.errors import CalibrantError
from calibrant.graph.prepare import Prepared
from calibrant.graph.save import staging
from calibrant.parallel import default_threads
from calibrant.pipeline.checkpoint import Checkpoint
from calibrant.pipeline.samples import Samples
from calibrant.pipeline.workers import Shard, connected, spread, worker_count
from calibrant.progress import track
from calibrant.runtime.observe import Observer, Probe
from calibrant.runtime.session import Providers, release_pool
from calibrant.stats import Statistics, View

_SHARDS_PER_WORKER = 3
_BATCHES_PER_TASK = 8


@dataclass(frozen=True)
class Compute:
    providers: Providers = None
    workers: int | None = None
    executor: Any = None

    def __post_init__(self) -> None:
        if self.workers is not None and (type(self.workers) is not int or self.workers < 1):
            raise CalibrantError(f"workers must be a whole number of at least 1, not {self.workers!r}.")


def collect(
    prepared: Prepared,
    data: Data,
    tensors: Collection[str],
    views: Collection[View],
    compute: Compute,
    *,
    checkpoint: Checkpoint | None = None,
    samples: Samples | None = None,
    shard: tuple[int, int] = (1, 1),
) -> Statistics:
    network, specs = prepared.network, prepared.source.specs
    checkpoint = checkpoint or Checkpoint(None, Statistics(fingerprint=network.fingerprint), resume=False)
    samples = samples or Samples(keep=False)
    tensors = {*tensors, *network.floats.intersection(network.inputs)}

    def is_ours(position: int) -> bool:
        return position % shard[1] == shard[0] - 1

    def pending(wanted: Callable[[int], bool]) -> Iterator[Batch]:
        return samples.sift(checkpoint.remaining(batches(data, specs, wanted)))

    with staging() as stage, connected(compute.executor) as executor:
        probe = Probe.of(stage, prepared.model, network, prepared.source.name, tensors, views, compute.providers)
        if executor is None:
            _observe_here(Observer(probe, stage), pending(is_ours), checkpoint, compute.workers or default_threads())
            release_pool()
            return checkpoint.stats
        tasks: Iterable[Iterable[Batch]]
        if data.is_path:
            ours: set[int] = set()

            def is_needed_here(position: int) -> bool:
                samples.count = position + 1
                ours.update([position] * is_ours(position))
                return is_ours(position) and (position in checkpoint.done or samples.wants(position))

            for _ in pending(is_needed_here):
                pass
            left = sorted(ours - checkpoint.done.keys() - {batch.record.position for batch in samples.held_out})
            count = min(_SHARDS_PER_WORKER * (compute.workers or worker_count(executor)), len(left))
            files = replace(data, source=Path(data.source).absolute())
            tasks = [Shard(files, specs, frozenset(left[index::count])) for index in range(count)]
        else:
            stream = pending(is_ours)
            tasks = iter(lambda: list(islice(stream, _BATCHES_PER_TASK)), [])
        empty = Statistics(fingerprint=network.fingerprint, rows=checkpoint.stats.rows)
        for part in track(spread(executor, probe, stage, empty, tasks), "Observing shards"):
            checkpoint.stats._absorb(part)
            if checkpoint.due:
                checkpoint.save()
    return checkpoint.stats


def _observe_here(observer: Observer, stream: Iterator[Batch], checkpoint: Checkpoint, threads: int) -> None:
    stream = track(stream, "Observing batches")

    def until_due() -> Iterator[Batch]:
        while not checkpoint.due and (batch := next(stream, None)):
            yield batch

    try:
        for first in stream:
            observer.observe_all(chain([first], until_due()), checkpoint.stats, threads)
            if checkpoint.due:
                checkpoint.save()
    except KeyboardInterrupt:
        if not observer.unfinished:
            checkpoint.save()
        raise
