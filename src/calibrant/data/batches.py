"""Loads, checks and labels the inputs of single model calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice

import numpy as np
import xxhash

from calibrant.core.stats import BatchRecord
from calibrant.data.cutting import Rows, cut_whole_set, in_batches, rows_of
from calibrant.data.decoder import derived_inputs, derived_names, with_declared_caches
from calibrant.data.drawing import draw, drawn_positions
from calibrant.data.item import MAX_BATCH_BYTES, Item
from calibrant.data.labelling import Labeller
from calibrant.data.matching import inputs_of, labels_of
from calibrant.data.model_config import ModelConfig, read_model_config
from calibrant.data.options import Data, LabelSource, label_source
from calibrant.data.passages import Call, Passage
from calibrant.data.sample import Sample
from calibrant.data.signatures import by_signature, signatures_for
from calibrant.data.sources import can_be_read_again, forked, has_an_end, items
from calibrant.data.spec import Feed, InputSpec
from calibrant.data.streams import handed_states, initial_states, is_stream, passages
from calibrant.errors import CalibrantError, warn

# A loader makes every batch that it is asked for, so `max_batches` draws from at most this many times as many.
_LOADER_REACH = 64


@dataclass(frozen=True)
class Batch:
    """The input of one model call. For a model with a state it is a passage of calls, and `feed` a typical one."""

    record: BatchRecord
    feed: Feed
    samples: tuple[Sample, ...] = ()  # one for each real entry along the first axis; filler rows come after those
    passage: Passage | None = None
    signature: str = ""  # the entry point that it is for, unless that is the model's first

    def joined(self) -> Batch:
        """With all calls of its passage as the rows of `feed`. That is for judging outputs, and not for running."""
        if self.passage is None:
            return self
        samples = tuple(sample for call in self.passage.calls for sample in call.samples)
        return replace(self, feed=self.passage.joined_feed(), samples=samples)


_Unread = Callable[[int], Batch]
"""Loads a batch, given its position."""


def batches(
    data: Data, specs: Sequence[InputSpec], wanted: Callable[[int], bool] | None = None, stop: int | None = None
) -> Iterator[Batch]:
    """The checked batches, or only those at the positions that are `wanted`. The reading ends at position `stop`."""
    config = read_model_config(data.model_folder)
    signatures = by_signature(with_declared_caches(specs, config))
    readers = [_Reader(data, signatures, key, config) for key in signatures]

    def all_unread() -> Iterator[_Unread]:
        is_empty = True
        rest = data
        for reader in readers:
            own, rest = (rest, rest) if reader is readers[-1] else forked(rest)
            for unread in reader.unread(own):
                is_empty = False
                yield unread
        if is_empty:
            raise CalibrantError(
                f"There are no samples in {data}. Give at least one batch, and about a hundred samples."
            )

    for position, load in enumerate(islice(_within_max_batches(all_unread, data), stop)):
        if wanted is None or wanted(position):
            yield load(position)


class _Reader:
    """Reads the batches that are meant for one signature."""

    def __init__(
        self, data: Data, signatures: Mapping[str, Sequence[InputSpec]], key: str, config: ModelConfig
    ) -> None:
        self._data = data
        self._signatures = signatures
        self._key = key
        self._specs = signatures[key]
        self._config = config
        self._fixed_size = _fixed_batch_size(self._specs)
        if self._fixed_size and data.batch_size not in (None, self._fixed_size):
            raise CalibrantError(
                f"The model fixes its batch size at {self._fixed_size}. Leave out the batch size {data.batch_size}."
            )
        self._labeller = Labeller(data, self._specs, lambda: _parts(self._items(data), data, self._specs))

    def unread(self, data: Data) -> Iterator[_Unread]:
        """A loader for each batch. `data` is the reader's own, or a fork of it."""
        own = self._items(data)
        first = next(own, None)
        if first is None:
            return
        own = chain([first], own)
        given = inputs_of(first, self._specs).keys() if any(spec.state for spec in self._specs) else ()
        if is_stream(self._specs, given):
            states = handed_states(self._specs, given)
            yield from (partial(self._of_passage, each) for each in passages(self._calls(own, given), states))
            return
        count = 0
        size = data.batch_size or self._fixed_size
        for group in in_batches(_parts(own, data, self._specs), size, join=data.batch_size is not None):
            yield partial(self._of_rows, group, count)
            count += sum(rows.count for rows in group)
        self._labeller.check_count(count)

    def _items(self, data: Data) -> Iterator[Item]:
        every = items(data, self._signatures[""])
        return (item for item in every if self._key in signatures_for(item, self._signatures))

    def _calls(self, own: Iterable[Item], given: Collection[str]) -> Iterator[Iterator[Call]]:
        """The calls of each item. Its rows follow each other in time, unless it is a stack or has their states."""
        count = 0
        has_states = any(spec.state and spec.name in given for spec in self._specs)

        def calls_of(item: Item) -> Iterator[Call]:
            nonlocal count
            for rows in _parts([replace(item, is_whole_set=False)], self._data, self._specs):
                is_one_call = has_states or rows.origin != item.origin
                size = self._data.batch_size or self._fixed_size or (None if is_one_call else 1)
                for group in in_batches([rows], size, join=False):
                    feed, _ = _load(group, self._specs, self._fixed_size, self._config)
                    yield Call(
                        feed | initial_states(self._specs, feed), self._labeller.samples(group, count), group[0].origin
                    )
                    count += group[0].count

        yield from map(calls_of, own)
        self._labeller.check_count(count)

    def _of_rows(self, group: Sequence[Rows], first_index: int, position: int) -> Batch:
        """`first_index` is that of its first sample, among all of the data's."""
        feed, is_silent = _load(group, self._specs, self._fixed_size, self._config)
        count = sum(rows.count for rows in group)
        record = BatchRecord(position, _digest(feed, self._key), count, _origin(group), is_silent)
        return Batch(record, feed, self._labeller.samples(group, first_index), signature=self._key)

    def _of_passage(self, passage: Passage, position: int) -> Batch:
        """It counts as one sample, however many calls it has."""
        feed = passage.joined_feed()
        is_silent = not any(array.any() for array in feed.values() if array.ndim)
        record = BatchRecord(position, _digest(feed, self._key), 1, _origin(passage.calls), is_silent)
        typical = passage.recording[passage.typical]
        return Batch(
            record, {name: np.array(array) for name, array in typical.feed.items()}, typical.samples, passage, self._key
        )


def _within_max_batches(all_groups: Callable[[], Iterator[_Unread]], data: Data) -> Iterable[_Unread]:
    """Drawn from all of the data. A stream, which may be endless, gives its first ones."""
    most = data.max_batches
    if most is None:
        return all_groups()
    if can_be_read_again(data):  # counted first, since an unread group can hold a file open
        chosen = drawn_positions(most, among=sum(1 for _ in all_groups()))
        return (group for position, group in enumerate(islice(all_groups(), max(chosen) + 1)) if position in chosen)
    if not has_an_end(data):
        return islice(all_groups(), most)
    groups = all_groups()
    drawn = draw(islice(groups, _LOADER_REACH * most), most)
    if next(groups, None):
        warn(
            f"The {most} batches are drawn from only the first {_LOADER_REACH * most} of the loader. If it is sorted, "
            "let it shuffle."
        )
    return drawn


def _fixed_batch_size(specs: Sequence[InputSpec]) -> int | None:
    derived = derived_names(specs)
    return next((spec.fixed(0) for spec in specs if spec.shape and spec.name not in derived and not spec.state), None)


def _parts(own: Iterable[Item], data: Data, specs: Sequence[InputSpec]) -> Iterator[Rows]:
    """The batches as the data holds them, before a batch size is applied."""
    source = label_source(data)
    column = data.labels if source is LabelSource.COLUMN else None
    for item in own:
        labels = None
        if source in (LabelSource.CARRIED, LabelSource.COLUMN) and not item.is_labelled:
            labels = labels_of(item, specs, column)
        for rows in rows_of(item, specs, labels):
            if rows.count == 0:
                continue
            if column and labels and not rows.labels:
                raise CalibrantError(
                    f"{rows.origin} has {rows.count} samples, but {column!r} has the shape {labels.shape}. "
                    "Give one label for each sample."
                )
            is_stack = rows.origin != item.origin
            if item.is_whole_set and not is_stack and data.batch_size is None:
                yield from cut_whole_set(rows, specs)
            else:
                yield rows


def _origin(parts: Sequence[Rows] | Sequence[Call]) -> str:
    return parts[0].origin if len(parts) == 1 else f"{parts[0].origin} to {parts[-1].origin}"


def _load(
    group: Sequence[Rows], specs: Sequence[InputSpec], fixed_size: int | None, config: ModelConfig
) -> tuple[Feed, bool]:
    """The inputs, and whether those that the data gave are all zeros."""
    first = group[0]
    count = sum(rows.count for rows in group)
    origin = _origin(group)
    size = fixed_size or count
    if count < size:
        warn(f"A batch had fewer than the {size} samples that the model fixes; its own were repeated to fill it.")
    feed = {}
    for spec in specs:
        if spec.name not in first.arrays:
            continue
        array = _read_input(group, spec)
        if count < size and spec.name in first.batched and spec.fixed(0) != count:
            array = array[np.arange(size) % count]
        feed[spec.name] = spec.checked(array, origin)
    is_silent = not any(array.any() for array in feed.values())
    return feed | derived_inputs(specs, feed, config), is_silent


def _read_input(group: Sequence[Rows], spec: InputSpec) -> np.ndarray:
    parts = []
    for rows in group:
        array = rows.arrays[spec.name]
        if math.prod(array.shape) * spec.dtype.itemsize > MAX_BATCH_BYTES:
            raise CalibrantError(
                f"{rows.origin}: input {spec.name!r} is larger than the limit of {MAX_BATCH_BYTES >> 30} GiB for "
                "one batch. Give a batch size."
            )
        parts.append(array.whole())
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _digest(feed: Feed, signature: str) -> int:
    """Stored statistics and checkpoints know their batches by this, so it must never change."""
    digest = xxhash.xxh3_64(signature.encode())
    for name, array in feed.items():
        digest.update(f"{name} {array.shape}".encode())
        if array.dtype == object:
            digest.update(repr(array.tolist()).encode())
        else:
            digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.intdigest()
