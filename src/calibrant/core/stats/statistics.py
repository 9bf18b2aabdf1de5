"""`Statistics`, which is everything observed about one model on some batches, and `Collector`, which builds it."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from calibrant.core.stats import file
from calibrant.core.stats.activation import ActivationStats, add_summary
from calibrant.core.stats.channels import DEFAULT_ROWS, ChannelStats
from calibrant.core.stats.contents import BatchKey, BatchRecord, Contents
from calibrant.core.stats.summary import Summary, as_float32, summarize
from calibrant.core.stats.views import View
from calibrant.errors import CalibrantError
from calibrant.support.files import PathLike


class Statistics(Mapping[str, ActivationStats]):
    """A model's tensor names, each with its `ActivationStats`. `calibrate` returns one, and `quantize` takes it.

    Args:
        tensors: Statistics that you made yourself, by tensor name.
        fingerprint: That of the model which they describe; any other model refuses them. Without one, they are
            matched by tensor name.
        rows: The most rows that were kept of each layer's input. Only statistics that agree in this can be merged.
    """

    def __init__(
        self, tensors: Mapping[str, ActivationStats] | None = None, *, fingerprint: str = "", rows: int = DEFAULT_ROWS
    ) -> None:
        _check_rows(rows)
        self.fingerprint = fingerprint
        self.rows = rows
        self._tensors = dict(tensors or {})
        self._channels: Mapping[View, ChannelStats] = {}
        self._batches: Sequence[BatchRecord] = ()
        self._sensitivities: Mapping[str, Mapping[BatchKey, np.ndarray]] = {}

    def __getitem__(self, name: str) -> ActivationStats:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._tensors))

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"Statistics({len(self)} tensors, {len(self._batches)} batches)"

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._sensitivities = {}  # pickles from before there were any lack them
        vars(self).update(state)

    @property
    def batches(self) -> list[BatchRecord]:
        """The batches observed, in the order of the data."""
        return sorted(self._batches)

    def merge(self, *others: Statistics) -> Statistics:
        """New statistics of all the batches, exactly as if one run had seen them.

        Args:
            *others: Statistics of other batches. Those of another model, and batches counted twice, are refused.
        """
        collector = Collector(self.fingerprint, self.rows)
        for part in (self, *others):
            collector.absorb(part)
        return collector.statistics()

    def save(self, path: PathLike) -> None:
        """Write a `.calib` file. It holds the sampled rows, which come from your data.

        Args:
            path: Where to write it. An earlier file there is replaced only once the new one is whole.
        """
        contents = Contents(
            self.fingerprint, self.rows, self._tensors, self._channels, self._batches, self._sensitivities
        )
        file.write(path, contents)

    @classmethod
    def load(cls, path: PathLike) -> Statistics:
        """Read statistics from a file.

        Args:
            path: A file that `save` wrote, or a `.json` file that trustformers' `save_calibration` did.
        """
        return _statistics_of(file.read(path))


def row_samples(stats: Statistics) -> Mapping[View, ChannelStats]:
    """The channels' extremes and the sampled rows of each view."""
    return stats._channels


def sensitivities(stats: Statistics) -> Mapping[str, list[np.ndarray]]:
    """For each tensor, the float32 estimates of the batches that gave one, in the order of the data."""
    return {
        tensor: [by_batch[key] for key in sorted(by_batch)] for tensor, by_batch in sorted(stats._sensitivities.items())
    }


class Collector:
    """Gathers statistics batch by batch. Several threads may add to it at once, and their order does not show.

    Args:
        fingerprint: That of the model observed.
        rows: The most rows to keep of each view.
    """

    def __init__(self, fingerprint: str, rows: int = DEFAULT_ROWS) -> None:
        _check_rows(rows)
        self.fingerprint = fingerprint
        self.rows = rows
        self._tensors: dict[str, ActivationStats] = {}
        self._channels: dict[View, ChannelStats] = {}
        self._batches: list[BatchRecord] = []
        self._sensitivities: dict[str, dict[BatchKey, np.ndarray]] = {}
        self._lock = threading.Lock()

    def observe(self, batch: BatchRecord, name: str, calls: Sequence[Any], views: Iterable[View] = ()) -> None:
        """Add what one batch gave for a tensor.

        Args:
            batch: The batch.
            name: The tensor's name.
            calls: Its values: one array, or one for each turn of a loop.
            views: The ways in which layers cut it into rows, each of which is sampled.
        """
        arrays = [as_float32(array) for array in calls]
        first, *later = [summarize(array) for array in arrays] or [Summary()]
        self.add_summary(batch, name, sum(later, start=first))
        for view in views:
            for call, array in enumerate(arrays):
                self.add_rows(batch, view, array, call)

    def add_summary(self, batch: BatchRecord, name: str, summary: Summary) -> None:
        """Add all of one batch's values of the tensor `name`, already counted."""
        with self._lock:
            stats = self._tensors.setdefault(name, ActivationStats())
            add_summary(stats, summary, position=batch.position, digest=batch.digest)

    def add_rows(self, batch: BatchRecord, view: View, array: np.ndarray, call: int) -> None:
        """Sample the rows of a contiguous float32 array. `call` numbers the arrays that one batch gives for a view."""
        with self._lock:
            channels = self._channels.setdefault(view, ChannelStats(self.rows))
        seed = xxhash.xxh3_64_intdigest(f"{call} {view.tensor}".encode(), batch.digest)
        channels.update(view, array, seed)

    def add_sensitivity(self, record: BatchRecord, tensor: str, values: np.ndarray) -> None:
        """Keep one batch's estimate of how much the model's output depends on a tensor.

        Args:
            record: The batch. It has one estimate for each tensor, so a second replaces the first.
            tensor: The tensor's name.
            values: An array of any shape. A float32 copy is kept.
        """
        estimate = np.array(values, np.float32, order="C")
        estimate.flags.writeable = False
        with self._lock:
            self._sensitivities.setdefault(tensor, {})[record.position, record.digest] = estimate

    def finish_batch(self, batch: BatchRecord) -> None:
        """Note that all of a batch's tensors have been added."""
        with self._lock:
            self._batches.append(batch)

    def absorb(self, other: Statistics, origin: object = "the statistics") -> None:
        """Add the statistics of other batches of the same model. `origin` names them in errors."""
        with self._lock:
            self._check_mergeable(other, origin)
            self._batches += other._batches
            for name, stats in other._tensors.items():
                self._tensors[name] = self._tensors.get(name, ActivationStats()).merge(stats)
            for view, channels in other._channels.items():
                if view in self._channels:
                    self._channels[view].absorb(channels)
                else:
                    self._channels[view] = channels.copy()
            for name, by_batch in other._sensitivities.items():
                self._sensitivities.setdefault(name, {}).update(by_batch)

    def statistics(self) -> Statistics:
        """All that was added so far. What is added later does not change it."""
        with self._lock:
            contents = Contents(
                self.fingerprint,
                self.rows,
                tensors={name: stats.copy() for name, stats in self._tensors.items()},
                channels={view: channels.copy() for view, channels in self._channels.items()},
                batches=tuple(self._batches),
                sensitivities={name: dict(by_batch) for name, by_batch in self._sensitivities.items()},
            )
        return _statistics_of(contents)

    def _check_mergeable(self, other: Statistics, origin: object) -> None:
        if other.fingerprint != self.fingerprint:
            raise CalibrantError(
                f"Cannot merge {origin}: they come from another model or other weights, or from an older version of "
                "Calibrant. Calibrate every shard on the same model, with one version."
            )
        if other.rows != self.rows:
            raise CalibrantError(
                f"Cannot merge {origin}: they keep {other.rows} rows, and the others {self.rows}. Give every shard the "
                "same --rows."
            )
        # Shards of one source have different positions, and that source may well hold a batch twice.
        positions = {batch.position for batch in self._batches}
        if positions.isdisjoint(batch.position for batch in other._batches):
            return
        digests = {batch.digest for batch in self._batches}
        for batch in other._batches:
            if batch.digest in digests:
                raise CalibrantError(
                    f"Cannot merge {origin}: the shards overlap, so {batch.origin} would count twice. "
                    "Give each shard once, all cut with the same N."
                )


def _statistics_of(contents: Contents) -> Statistics:
    stats = Statistics(contents.tensors, fingerprint=contents.fingerprint, rows=contents.rows)
    stats._channels = contents.channels
    stats._batches = contents.batches
    stats._sensitivities = contents.sensitivities
    return stats


def _check_rows(rows: int) -> None:
    if type(rows) is not int or rows < 0:
        raise CalibrantError(f"rows must be a whole number, 0 or more, not {rows!r}.")
