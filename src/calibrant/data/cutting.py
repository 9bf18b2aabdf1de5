"""Cuts and joins items into the inputs of single model calls. This needs only shapes, so a shard reads only its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from calibrant.data.item import Item, Lazy
from calibrant.data.matching import inputs_of
from calibrant.data.sample import Sample
from calibrant.data.spec import InputSpec
from calibrant.errors import CalibrantError

# A lone array within both of these bounds may well be meant as one batch, and stays whole.
_LARGEST_WHOLE_COUNT = 32
_LARGEST_WHOLE_VALUES = 1 << 23
# A larger one is cut into at least this many batches, so that some can be held out.
_FEWEST_CUTS = 16
# Larger cuts mean fewer model calls, and more activations in memory at once.
_VALUES_PER_CUT = 1 << 18
_LARGEST_CUT = 256
_VALUES_PER_TOKEN = 256  # the model's first layer turns each token into a vector


@dataclass(frozen=True)
class Rows:
    """Some samples of one item."""

    origin: str
    arrays: dict[str, Lazy]
    batched: frozenset[str]  # the other arrays, such as a sample rate, go with every cut whole
    count: int
    sample: Callable[[int], Sample]  # by row
    labels: Lazy | None  # those that the item carries, one for each row

    def cut(self, start: int, stop: int) -> Rows:
        if start == 0 and stop == self.count:
            return self
        return replace(
            self,
            origin=f"{self.origin}, rows {start}-{stop - 1}",
            arrays=self.arrays | {name: self.arrays[name].rows(start, stop) for name in self.batched},
            count=stop - start,
            sample=lambda row: self.sample(start + row),
            labels=self.labels.rows(start, stop) if self.labels else None,
        )

    def can_follow(self, other: Rows) -> bool:
        """Whether both fit in one batch. Inputs without a batch axis may differ between items, so they prevent it."""
        if not (self.batched == other.batched == set(self.arrays) == set(other.arrays)):
            return False
        return all(array.shape[1:] == other.arrays[name].shape[1:] for name, array in self.arrays.items())


def rows_of(item: Item, specs: Sequence[InputSpec], labels: Lazy | None) -> Iterator[Rows]:
    """The item as one batch, or as several if its arrays have one axis more than the model's inputs."""
    arrays, stacked = _with_batch_axes(inputs_of(item, specs), specs, item.origin)
    if not stacked:
        yield _rows(item, item.origin, arrays, labels)
        return
    lengths = {name: arrays[name].shape[0] for name in stacked}
    if len(set(lengths.values())) > 1:
        raise CalibrantError(
            f"{item.origin}: the inputs hold different numbers of batches, {lengths}. Make them agree."
        )
    length = lengths[stacked[0]]
    for index in range(length):
        batch = arrays | {name: arrays[name].entry(index) for name in stacked}
        batch_labels = labels.entry(index) if labels and labels.shape[:1] == (length,) else None
        yield _rows(item, f"{item.origin}, batch {index}", batch, batch_labels)


def in_batches(parts: Iterable[Rows], size: int | None, join: bool) -> Iterator[list[Rows]]:
    """The rows of each batch. Parts are cut to at most `size` rows, and with `join` short ones are filled up."""
    group: list[Rows] = []
    for part in parts:
        if group and not (join and part.can_follow(group[0])):
            yield group
            group = []
        start = 0
        while start < part.count:
            room = (size or part.count) - sum(rows.count for rows in group)
            stop = min(start + room, part.count)
            group.append(part.cut(start, stop))
            if stop - start == room:
                yield group
                group = []
            start = stop
    if group:
        yield group


def cut_whole_set(rows: Rows, specs: Sequence[InputSpec]) -> Iterator[Rows]:
    """Batches of a sensible size from the arrays that hold all of the data, if they are large and can be cut."""
    given = [spec for spec in specs if spec.name in rows.arrays and rows.arrays[spec.name].shape]
    values = sum(math.prod(rows.arrays[spec.name].shape) for spec in given)
    is_small = rows.count <= _LARGEST_WHOLE_COUNT and values <= _LARGEST_WHOLE_VALUES
    if is_small or not _first_axis_counts_samples(rows, given):
        yield rows
        return
    values_per_row = max(_values_in_row(rows.arrays[spec.name], spec) for spec in given)
    size = max(min(rows.count // _FEWEST_CUTS, _VALUES_PER_CUT // values_per_row, _LARGEST_CUT), 1)
    for start in range(0, rows.count, size):
        yield rows.cut(start, min(start + size, rows.count))


def _values_in_row(array: Lazy, spec: InputSpec) -> int:
    values = max(math.prod(array.shape[1:]), 1)
    holds_tokens = spec.dtype.kind == "i" and spec.dtype.itemsize >= 4 and len(array.shape) == 2
    return values * _VALUES_PER_TOKEN if holds_tokens else values


def _first_axis_counts_samples(rows: Rows, specs: Sequence[InputSpec]) -> bool:
    """Not so for one long signal, or for the nodes of a graph beside their edges or their adjacency matrix."""
    for spec in specs:
        shape = rows.arrays[spec.name].shape
        if spec.name not in rows.batched or spec.fixed(0):
            return False
        if any(shape[axis] == rows.count and not spec.fixed(axis) for axis in range(1, len(shape))):
            names = spec.shape or (None,)
            if names[0] is None or names[0] in names[1:]:
                return False
    return any(len(rows.arrays[spec.name].shape) > 1 for spec in specs)


def _with_batch_axes(
    given: dict[str, Lazy], specs: Sequence[InputSpec], origin: str
) -> tuple[dict[str, Lazy], list[str]]:
    """The arrays, with a batch axis for those that are single samples, and the names of the stacks of batches."""
    ranked = [spec for spec in specs if spec.name in given and spec.shape is not None]
    extra_axes = {spec.name: len(given[spec.name].shape) - len(spec.shape or ()) for spec in ranked}
    is_one_batch = 0 in extra_axes.values()
    arrays = dict(given)
    stacked = []
    for spec in ranked:
        array = given[spec.name]
        if is_one_batch and spec.shape == () and array.shape == (1,):
            arrays[spec.name] = array.entry(0)
        elif extra_axes[spec.name] == 1:
            stacked.append(spec.name)
        elif extra_axes[spec.name] == -1 and spec.accepts((spec.fixed(0) or 1, *array.shape)):
            arrays[spec.name] = array.with_batch_axis()
        elif extra_axes[spec.name] != 0:
            raise spec.wrong_shape(array.shape, origin)
    return arrays, stacked


def _rows(item: Item, origin: str, arrays: dict[str, Lazy], labels: Lazy | None) -> Rows:
    count = next((array.shape[0] for array in arrays.values() if array.shape), 1)
    batched = frozenset(name for name, array in arrays.items() if array.shape[:1] == (count,))

    def sample(row: int) -> Sample:
        if len(item.samples) == count:
            return item.samples[row]
        return Sample(origin if count == 1 else f"{origin}, row {row}", file=item.file)

    if labels and labels.shape[:1] != (count,):
        labels = labels.with_batch_axis() if count == 1 else None
    return Rows(origin, arrays, batched, count, sample, labels)
