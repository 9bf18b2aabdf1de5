"""Loads, checks and labels the inputs of single model calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
import xxhash

from calibrant.core.stats import BatchRecord
from calibrant.data.cutting import Rows, cut_whole_set, in_batches, rows_of
from calibrant.data.decoder import derived_inputs, derived_names, with_declared_caches
from calibrant.data.drawing import draw, drawn_positions
from calibrant.data.item import MAX_BATCH_BYTES
from calibrant.data.label_values import class_names, plain_label
from calibrant.data.labels import LabelsInOrder, open_labels
from calibrant.data.matching import labels_of
from calibrant.data.model_config import ModelConfig, read_model_config
from calibrant.data.options import Data, LabelSource, label_source
from calibrant.data.sample import Sample
from calibrant.data.sources import can_be_read_again, has_an_end, items
from calibrant.data.spec import Feed, InputSpec
from calibrant.errors import CalibrantError, warn

# A loader makes every batch that it is asked for, so `max_batches` draws from at most this many times as many.
_LOADER_REACH = 64


@dataclass(frozen=True)
class Batch:
    """The input of one model call."""

    record: BatchRecord
    feed: Feed
    samples: tuple[Sample, ...] = ()  # one for each real entry along the first axis; filler rows come after those


def batches(
    data: Data, specs: Sequence[InputSpec], wanted: Callable[[int], bool] | None = None, stop: int | None = None
) -> Iterator[Batch]:
    """The checked batches, or only those at the positions that are `wanted`. The reading ends at position `stop`."""
    config = read_model_config(data.model_folder)
    specs = with_declared_caches(specs, config)
    fixed_size = _fixed_batch_size(specs)
    if fixed_size and data.batch_size not in (None, fixed_size):
        raise CalibrantError(
            f"The model fixes its batch size at {fixed_size}. Leave out the batch size {data.batch_size}."
        )
    labeller = _Labeller(data, specs)

    def all_groups() -> Iterator[_Group]:
        sample_count = 0
        for rows in in_batches(_parts(data, specs), data.batch_size or fixed_size, join=data.batch_size is not None):
            yield _Group(rows, sample_count)
            sample_count += sum(part.count for part in rows)
        if sample_count == 0:
            raise CalibrantError(
                f"There are no samples in {data}. Give at least one batch, and about a hundred samples."
            )
        labeller.check_count(sample_count)

    for position, group in enumerate(islice(_within_max_batches(all_groups, data), stop)):
        if wanted is None or wanted(position):
            record, feed = _load(position, group.rows, specs, fixed_size, config)
            yield Batch(record, feed, labeller.samples(group.rows, group.first_index))


@dataclass(frozen=True)
class _Group:
    """The rows of one batch, still unread."""

    rows: Sequence[Rows]
    first_index: int  # of its first sample, among all of the data's


def _within_max_batches(all_groups: Callable[[], Iterator[_Group]], data: Data) -> Iterable[_Group]:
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
    return next((spec.fixed(0) for spec in specs if spec.shape and spec.name not in derived), None)


def _parts(data: Data, specs: Sequence[InputSpec]) -> Iterator[Rows]:
    """The batches as the data holds them, before a batch size is applied."""
    source = label_source(data)
    column = data.labels if source is LabelSource.COLUMN else None
    for item in items(data, specs):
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


class _Labeller:
    """Gives the samples of a batch their labels, from `Data.labels` or from the data itself."""

    def __init__(self, data: Data, specs: Sequence[InputSpec]) -> None:
        self._data = data
        self._specs = specs
        self._given = open_labels(data, specs)
        if isinstance(self._given, LabelsInOrder) and can_be_read_again(data):
            # Labels that are out of step are better found before the work, which may not read to the end.
            self.check_count(sum(rows.count for rows in _parts(data, specs)))

    def samples(self, group: Sequence[Rows], first_index: int) -> tuple[Sample, ...]:
        samples = [sample for rows in group for sample in self._with_own_labels(rows)]
        if self._given is not None:
            return tuple(self._given.attach(sample, index) for index, sample in enumerate(samples, first_index))
        return tuple(self._with_classes(sample) for sample in samples)

    def check_count(self, sample_count: int) -> None:
        if isinstance(self._given, LabelsInOrder):
            self._given.check_count(sample_count)

    def _with_own_labels(self, rows: Rows) -> list[Sample]:
        samples = [rows.sample(row) for row in range(rows.count)]
        if rows.labels is None:
            return samples
        try:
            labels = [plain_label(label) for label in rows.labels.whole()]
        except CalibrantError:
            if self._data.labels is None:
                return samples  # pickled, for instance, and nobody asked for them
            raise
        return [replace(sample, label=label) for sample, label in zip(samples, labels, strict=True)]

    def _with_classes(self, sample: Sample) -> Sample:
        if isinstance(sample.label, str) and not sample.classes:
            return replace(sample, classes=self._own_classes)
        return sample

    @cached_property
    def _own_classes(self) -> tuple[str, ...]:
        if not can_be_read_again(self._data):
            return ()
        parts = _parts(self._data, self._specs)
        try:
            return class_names(sample.label for rows in parts for sample in self._with_own_labels(rows))
        except CalibrantError:
            if self._data.labels is not None:
                raise
            return ()  # the faulty file is reported if the reading gets that far


def _load(
    position: int, group: Sequence[Rows], specs: Sequence[InputSpec], fixed_size: int | None, config: ModelConfig
) -> tuple[BatchRecord, Feed]:
    first = group[0]
    count = sum(rows.count for rows in group)
    origin = first.origin if len(group) == 1 else f"{first.origin} to {group[-1].origin}"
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
    feed |= derived_inputs(specs, feed, config)
    return BatchRecord(position, _digest(feed), count, origin, is_silent), feed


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


def _digest(feed: Feed) -> int:
    """Stored statistics and checkpoints know their batches by this, so it must never change."""
    digest = xxhash.xxh3_64()
    for name, array in feed.items():
        digest.update(f"{name} {array.shape}".encode())
        if array.dtype == object:
            digest.update(repr(array.tolist()).encode())
        else:
            digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.intdigest()
