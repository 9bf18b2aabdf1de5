"""Cuts a source's items into the inputs of single model calls. Cutting needs only shapes, so a shard reads its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import xxhash

from calibrant.data.decoder import derived_inputs, is_derived
from calibrant.data.item import MAX_BATCH_BYTES, Lazy, named
from calibrant.data.options import Data
from calibrant.data.sample import Sample
from calibrant.data.sources import items
from calibrant.data.spec import Feed, InputSpec
from calibrant.errors import CalibrantError, warn
from calibrant.stats import BatchRecord


@dataclass(frozen=True)
class Batch:
    record: BatchRecord
    feed: Feed
    samples: tuple[Sample, ...] = ()  # one for each real entry along the first axis


@dataclass(frozen=True)
class _Rows:
    """Some samples of one item. Arrays that are not `batched`, such as a sample rate, go with every cut whole."""

    origin: str
    arrays: dict[str, Lazy]
    batched: frozenset[str]
    count: int

    def cut(self, start: int, stop: int) -> _Rows:
        if (start, stop) == (0, self.count):
            return self
        arrays = {name: a.rows(start, stop) if name in self.batched else a for name, a in self.arrays.items()}
        return _Rows(f"{self.origin}, rows {start}-{stop - 1}", arrays, self.batched, stop - start)

    @property
    def layout(self) -> list[object]:
        return [(name, array.shape[name in self.batched :]) for name, array in self.arrays.items()]


def batches(data: Data, specs: Sequence[InputSpec], wanted: Callable[[int], bool] | None = None) -> Iterator[Batch]:
    """The checked batches, or only those at the positions that are `wanted`."""
    fixed = next((spec.fixed(0) for spec in specs if spec.shape and not is_derived(spec)), None)
    if fixed and data.batch_size not in (None, fixed):
        raise CalibrantError(f"The model fixes its batch size at {fixed}. Leave out the batch size {data.batch_size}.")
    parts = (
        part for item in items(data, specs) for part in _unstack(item.origin, named(item, specs, is_derived), specs)
    )
    groups = _regroup(parts, data.batch_size or fixed, join=data.batch_size is not None)
    position = -1
    for position, group in enumerate(islice(groups, data.max_batches)):
        if wanted is None or wanted(position):
            yield _load(position, group, specs, fixed)
    if position < 0:
        raise CalibrantError(f"There are no samples in {data}. Give at least one batch, and about a hundred samples.")


def _unstack(origin: str, arrays: dict[str, Lazy], specs: Sequence[InputSpec]) -> Iterator[_Rows]:
    wanted = {spec.name: spec for spec in specs if spec.name in arrays}
    extra = {name: len(arrays[name].shape) - len(spec.shape) for name, spec in wanted.items() if spec.shape is not None}
    for name, axes in extra.items():
        shape = arrays[name].shape
        if wanted[name].shape == () and shape == (1,) and 0 in extra.values():
            arrays[name], extra[name] = arrays[name].entry(0), 0
        elif abs(axes) > 1:
            raise wanted[name].wrong_shape(shape, origin)
        elif axes == -1:
            if not wanted[name].accepts((wanted[name].fixed(0) or 1, *shape)):
                raise wanted[name].wrong_shape(shape, origin)
            arrays[name] = arrays[name].with_batch_axis()
    stacked = {name: arrays[name].shape[0] for name, axes in extra.items() if axes == 1}
    if len(set(stacked.values())) > 1:
        raise CalibrantError(f"{origin}: the inputs hold different numbers of batches, {stacked}. Make them agree.")
    for index in range(max(stacked.values(), default=1)):
        part = {name: array.entry(index) if name in stacked else array for name, array in arrays.items()}
        count = next((array.shape[0] for array in part.values() if array.shape), 1)
        batched = frozenset(name for name, array in part.items() if array.shape[:1] == (count,))
        if count:
            yield _Rows(f"{origin}, batch {index}" if stacked else origin, part, batched, count)


def _regroup(parts: Iterable[_Rows], size: int | None, join: bool) -> Iterator[list[_Rows]]:
    group: list[_Rows] = []
    for part in parts:
        # Inputs without a batch axis may differ between items, so such items are never joined.
        if group and not (join and part.layout == group[0].layout and part.batched == set(part.arrays)):
            yield group
            group = []
        start = 0
        while start < part.count:
            room = (size or part.count) - sum(rows.count for rows in group)
            group.append(part.cut(start, min(start + room, part.count)))
            start += group[-1].count
            if group[-1].count == room:
                yield group
                group = []
    if group:
        yield group


def _load(position: int, group: list[_Rows], specs: Sequence[InputSpec], fixed: int | None) -> Batch:
    first, count = group[0], sum(rows.count for rows in group)
    origin = first.origin + (f" to {group[-1].origin}" if len(group) > 1 else "")
    if fixed and count < fixed:
        warn(f"A batch had fewer than the {fixed} samples that the model fixes; its own were repeated to fill it.")
    feed = {}
    for spec in specs:
        if spec.name not in first.arrays:
            continue
        parts = []
        for rows in group:
            lazy = rows.arrays[spec.name]
            if math.prod(lazy.shape) * spec.dtype.itemsize > MAX_BATCH_BYTES:
                raise CalibrantError(
                    f"{rows.origin}: input {spec.name!r} is larger than the limit of {MAX_BATCH_BYTES >> 30} GiB for "
                    "one batch. Give a batch size."
                )
            parts.append(lazy.whole())
        array = np.concatenate(parts) if len(parts) > 1 else parts[0]
        if fixed and count < fixed and spec.name in first.batched and spec.fixed(0) != count:
            array = array[np.arange(fixed) % count]
        feed[spec.name] = spec.checked(array, origin)
    silent = not any(array.any() for array in feed.values())
    feed |= derived_inputs(specs, feed)
    return Batch(BatchRecord(position, _digest(feed), count, origin, silent), feed)


def _digest(feed: Feed) -> int:
    digest = xxhash.xxh3_64()
    for name, array in feed.items():
        digest.update(f"{name} {array.shape}".encode())
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.reshape(-1).view(np.uint8).data)
    return digest.intdigest()
