"""`Statistics`: everything observed about one model on some batches."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from calibrant.errors import CalibrantError
from calibrant.files import PathLike
from calibrant.stats.activation import ActivationStats
from calibrant.stats.channels import DEFAULT_ROWS, ChannelStats
from calibrant.stats.summary import Summary, as_float32, summarize
from calibrant.stats.views import View


class BatchRecord(NamedTuple):
    position: int
    digest: int
    samples: int
    origin: str
    silent: bool = False  # all of its inputs are zero


class Statistics(Mapping[str, ActivationStats]):
    """Tensor name to `ActivationStats`, bound by `fingerprint` to the model that they describe."""

    def __init__(
        self, tensors: Mapping[str, ActivationStats] | None = None, *, fingerprint: str = "", rows: int = DEFAULT_ROWS
    ) -> None:
        if type(rows) is not int or rows < 0:
            raise CalibrantError(f"rows must be a whole number, 0 or more, not {rows!r}.")
        self.fingerprint = fingerprint
        self.rows = rows
        self._tensors = dict(tensors or {})
        self._channels: dict[View, ChannelStats] = {}
        self._batches: list[BatchRecord] = []
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> ActivationStats:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._tensors))

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"Statistics({len(self)} tensors, {len(self._batches)} batches)"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    @property
    def batches(self) -> list[BatchRecord]:
        """The batches observed, in the order of the data."""
        return sorted(self._batches)

    def merge(self, *others: Statistics) -> Statistics:
        """New statistics of all the batches. Refuses those of another model, and batches counted twice."""
        merged = Statistics(fingerprint=self.fingerprint, rows=self.rows)
        for part in (self, *others):
            merged._absorb(part)
        return merged

    def save(self, path: PathLike) -> None:
        from calibrant.stats.file import save_statistics

        save_statistics(self, path)

    @classmethod
    def load(cls, path: PathLike) -> Statistics:
        from calibrant.stats.file import load_statistics

        return load_statistics(path)

    def _absorb(self, other: Statistics, origin: object = "the statistics") -> None:
        if other.fingerprint != self.fingerprint:
            raise CalibrantError(
                f"Cannot merge {origin}: they come from another model or other weights. Calibrate every shard on the "
                "same model."
            )
        if other.rows != self.rows:
            raise CalibrantError(
                f"Cannot merge {origin}: they keep {other.rows} rows, and the others {self.rows}. Give every shard the "
                "same --rows."
            )
        # Shards of one source have different positions, and that source may hold a batch twice.
        if not {batch.position for batch in other._batches}.isdisjoint(batch.position for batch in self._batches):
            digests = {batch.digest for batch in self._batches}
            for batch in other._batches:
                if batch.digest in digests:
                    raise CalibrantError(
                        f"Cannot merge {origin}: the shards overlap, so {batch.origin} would count twice. "
                        "Give each shard once, all cut with the same N."
                    )
        self._batches += other._batches
        for name, stats in other._tensors.items():
            self._tensors.setdefault(name, ActivationStats())._absorb(stats)
        for view, channels in other._channels.items():
            self._channels.setdefault(view, ChannelStats(self.rows)).absorb(channels)


def row_samples(stats: Statistics) -> Mapping[View, ChannelStats]:
    """The sampled rows of each view."""
    return stats._channels


class Collector:
    """Gathers statistics batch by batch. Several threads may add to it at once."""

    def __init__(self, fingerprint: str, rows: int = DEFAULT_ROWS) -> None:
        self._stats = Statistics(fingerprint=fingerprint, rows=rows)

    @property
    def rows(self) -> int:
        return self._stats.rows

    def observe(self, batch: BatchRecord, name: str, calls: Sequence[Any], views: Iterable[View] = ()) -> None:
        """Add what one batch gave for a tensor: one array, or several from a loop."""
        arrays = [as_float32(array) for array in calls]
        summaries = [summarize(array) for array in arrays] or [Summary()]
        self.add_summary(batch, name, sum(summaries[1:], summaries[0]))
        for view in views:
            for call, array in enumerate(arrays):
                self.add_rows(batch, view, array, call)

    def add_summary(self, batch: BatchRecord, name: str, summary: Summary) -> None:
        with self._stats._lock:
            stats = self._stats._tensors.setdefault(name, ActivationStats())
            stats._add(summary, position=batch.position, digest=batch.digest)

    def add_rows(self, batch: BatchRecord, view: View, array: np.ndarray, call: int) -> None:
        with self._stats._lock:
            channels = self._stats._channels.setdefault(view, ChannelStats(self.rows))
        channels.update(view, array, xxhash.xxh3_64_intdigest(f"{call} {view.tensor}".encode(), batch.digest))

    def finish_batch(self, batch: BatchRecord) -> None:
        """Note that all of a batch's tensors have been added."""
        self._stats._batches.append(batch)

    def absorb(self, other: Statistics, origin: object = "the statistics") -> None:
        """Add the statistics of other batches of the same model. `origin` names them in errors."""
        self._stats._absorb(other, origin)

    def statistics(self) -> Statistics:
        """All that was added so far. It shares the collector's memory, so it is final only when adding has ended."""
        return self._stats
