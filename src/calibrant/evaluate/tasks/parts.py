"""Finds what in an output is signal, so that nothing large can hide the error of the rest.

Three things inflate an output's energy without telling anything: a mask such as -1e4, a constant offset, and a part
that is much larger than another, as boxes in pixels are beside scores. A `PartLayout` sets them apart. It is found
from the float model's values alone, and for an ordinary output it changes nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from calibrant.data import Feed
from calibrant.evaluate.tasks.signature import real_tokens

# Just inside the numbers that people mask with. The last holds for every output.
_MASK_LIMITS = (90.0, 900.0, 9e3, 9e4, 9e5, 9e7, 1e30)
_LIKELY_MASK = 9e3  # from here on, masks are expected even if the first batches had none
_POSITIVE_MASK = 9e7  # smaller positive numbers may well be answers, such as pixels
_MASK_GAP = 3  # a mask is at least this many times the size of every real value

# Each of these trades errors that stay hidden against false alarms on ordinary features.
_PART_GAP = 8  # a column starts a new part if the next larger one has this many times its peak
_PART_SPAN = 30  # or if the largest column of the part has
_FEWEST_VALUES = 4  # in a column; with fewer, its peak can be small by chance
_GAP_WITH_FEW_VALUES = 300
_NARROW = 16  # with no more columns than this, each is an answer of its own
_SMALLEST_SHARE = 1 / 8  # of the columns; fewer small ones, scattered among the others, are just idle features
_OFFSET_SHARE = 0.9  # of a part's energy; a mean that holds more is an offset
_COLUMN_OFFSET_SHARE = 0.999  # the same for a mean of each column, which ordinary features have a good deal of
_FEWEST_FOR_OFFSET = 8  # values that a mean is taken of

_WIDEST = 4096  # a longer axis goes over positions or a vocabulary, and is not searched for parts
_MOST_VALUES = 1 << 23  # that a layout is found from


@dataclass(frozen=True, eq=False)
class PartLayout:
    """How an output divides into parts along one axis, and what in it is mask or offset."""

    mask_limit: float = _MASK_LIMITS[-1]
    axis: int | None = None  # None if all columns are alike; then `part_of` and `offsets` have one entry
    part_of: np.ndarray = field(default_factory=lambda: np.zeros(1, int))  # the number of each column's part
    offsets: np.ndarray = field(default_factory=lambda: np.zeros(1))  # of each column

    @property
    def parts(self) -> int:
        return int(self.part_of.max()) + 1

    def fitted(self, shape: tuple[int, ...]) -> PartLayout:
        """This layout, or a plain one if an array of this shape has other columns."""
        if self.axis is None or shape[self.axis : self.axis + 1] == self.part_of.shape:
            return self
        return PartLayout(self.mask_limit)

    def is_real(self, values: np.ndarray) -> np.ndarray:
        """False for masks, infinities and NaN."""
        return (values > -self.mask_limit) & (values < max(self.mask_limit, _POSITIVE_MASK))

    def part_name(self, part: int) -> str:
        """Such as "columns 4 to 84"; empty if there is only one part."""
        return describe_indices(self.part_of == part, "column") if self.parts > 1 else ""

    def weights(self, values: np.ndarray) -> np.ndarray:
        """1 / the energy of each value's part, and 0 where it is not real, in a shape that broadcasts to the values."""
        layout = self.fitted(values.shape)
        values = values.astype(np.float32, copy=False)
        shape = [-1 if axis == layout.axis else 1 for axis in range(values.ndim)]
        real = layout.is_real(values)
        signal = np.where(real, values - layout.offsets.astype(np.float32).reshape(shape), 0)
        other_axes = tuple(axis for axis in range(values.ndim) if axis != layout.axis)
        by_column = np.atleast_1d(np.square(signal).sum(other_axes, dtype=np.float64))
        energies = np.bincount(layout.part_of, by_column)
        by_part = np.divide(1, energies, out=np.zeros(len(energies)), where=energies > 1e-30)
        weights = by_part[layout.part_of].astype(np.float32).reshape(shape)
        return weights if real.all() else weights * real


def describe_indices(is_chosen: np.ndarray, noun: str) -> str:
    """Such as "columns 4 to 84", for the noun "column"."""
    indices = np.flatnonzero(is_chosen)
    if len(indices) == 1:
        return f"{noun} {indices[0]}"
    if _is_one_run(indices):
        return f"{noun}s {indices[0]} to {indices[-1]}"
    return f"{len(indices)} of its {len(is_chosen)} {noun}s from {indices[0]} on"


def padding_of(shape: tuple[int, ...], feed: Feed) -> np.ndarray | None:
    """True where an output of this shape belongs to a padding token, broadcastable to it. None if nothing does."""
    if len(shape) < 3:
        return None
    padding = ~real_tokens(feed, shape[:2])
    return padding.reshape(padding.shape + (1,) * (len(shape) - 2)) if padding.any() else None


def without_padding(values: np.ndarray, feed: Feed) -> np.ndarray:
    """With NaN for padding tokens."""
    padding = padding_of(values.shape, feed)
    return values if padding is None else np.where(padding, np.nan, values)


def find_layout(examples: Sequence[np.ndarray], axes: Sequence[int] | None = None) -> PartLayout:
    """From what the float model gave for a few batches, along one of these axes. NaN marks values that do not count."""
    arrays = _first_values(examples)
    if not arrays:
        return PartLayout()
    plain = PartLayout(_mask_limit(np.concatenate([array.ravel() for array in arrays])))
    arrays = [np.where(plain.is_real(array), array, np.nan) for array in arrays]

    by_axis = {axis: _columns(arrays, axis) for axis in steady_axes(arrays) if axes is None or axis in axes}
    for axis, columns in by_axis.items():
        part_of = _parts(columns)
        if part_of.any():
            return PartLayout(plain.mask_limit, axis, part_of, _offsets(columns, part_of))
    for axis, columns in by_axis.items():
        means = _column_offsets(columns)
        if means is not None:
            return PartLayout(plain.mask_limit, axis, np.zeros(len(columns), int), means)
    values = np.concatenate([array.ravel() for array in arrays])
    return PartLayout(plain.mask_limit, offsets=np.array([_offset(values)]))


def _first_values(examples: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Whole rows, up to `_MOST_VALUES`. Of a row that is larger by itself, an even sample without its shape."""
    arrays: list[np.ndarray] = []
    room = _MOST_VALUES
    for example in examples:
        array = np.atleast_1d(example)
        if not array.size:
            continue
        rows = room // array[0].size
        if not rows and not arrays:
            step = 2 * (array.size // _MOST_VALUES) + 1  # odd, so that it seldom divides an axis
            return [array.ravel()[::step].astype(np.float32)]
        if rows:
            arrays.append(array[:rows].astype(np.float32))
            room -= arrays[-1].size
    return arrays


def _mask_limit(values: np.ndarray) -> float:
    """The lowest limit that has only masks beyond it, and a wide gap before it."""
    values = values[np.abs(values) < _MASK_LIMITS[-1]]
    for limit in _MASK_LIMITS[:-1]:
        is_real = PartLayout(limit).is_real(values)
        real = values[is_real]
        if not real.size or np.abs(real).max() > limit / _MASK_GAP:
            continue
        masks = np.abs(values[~is_real])
        if not masks.size:
            if limit >= _LIKELY_MASK:
                return limit
            continue
        # Masks are one number, or a sum of a few of them, give or take a real value.
        multiples = masks / masks.min()
        if np.all((np.abs(multiples - np.rint(multiples)) < 0.25) | (multiples > 100)):
            return limit
    return _MASK_LIMITS[-1]


def steady_axes(arrays: Sequence[np.ndarray]) -> list[int]:
    """The axes that may go over columns: the last first, and then the others after the batch's."""
    shape = arrays[0].shape
    if len(shape) < 2 or any(array.ndim != len(shape) for array in arrays):
        return []
    axes = [len(shape) - 1, *range(1, len(shape) - 1)]
    return [
        axis for axis in axes if 1 < shape[axis] <= _WIDEST and all(each.shape[axis] == shape[axis] for each in arrays)
    ]


def _columns(arrays: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """The values of each column along an axis, as (columns, values)."""
    return np.concatenate([np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1) for array in arrays], axis=1)


def _parts(columns: np.ndarray) -> np.ndarray:
    """The number of each column's part. Part 0 has the largest values."""
    highs = np.nan_to_num(np.fmax.reduce(columns, axis=1))
    lows = np.nan_to_num(np.fmin.reduce(columns, axis=1))
    peaks = np.maximum(highs, -lows)
    is_unit = (lows >= 0) & (highs <= 1)
    is_telling = columns.shape[1] >= _FEWEST_VALUES
    gap = _PART_GAP if is_telling else _GAP_WITH_FEW_VALUES

    order = [column for column in np.argsort(-peaks, kind="stable") if peaks[column]]
    groups = [order[:1]]
    for larger, column in pairwise(order):
        is_apart = peaks[larger] > gap * peaks[column] or peaks[groups[-1][0]] > max(_PART_SPAN, gap) * peaks[column]
        # Probabilities share one scale, however seldom one of them is high.
        if is_apart and not (is_unit[column] and is_unit[groups[-1]].all()):
            groups.append([])
        groups[-1].append(column)

    part_of = np.zeros(len(columns), int)
    part = 0
    for group in groups[1:]:
        if _is_an_answer(np.sort(group), len(columns)):
            part += 1
        part_of[group] = part
    part_of[peaks == 0] = part
    return part_of


def _is_an_answer(group: np.ndarray, width: int) -> bool:
    """Whether some small columns look like an output of their own that was joined to the others."""
    if width <= _NARROW or len(group) >= _SMALLEST_SHARE * width:
        return True
    return _is_one_run(group) and (len(group) > 2 or group[0] == 0 or group[-1] == width - 1)


def _is_one_run(columns: np.ndarray) -> bool:
    return bool(columns[-1] - columns[0] + 1 == len(columns))


def _offsets(columns: np.ndarray, part_of: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(columns))
    for part in range(part_of.max() + 1):
        chosen = part_of == part
        means = _column_offsets(columns[chosen])
        offsets[chosen] = _offset(columns[chosen]) if means is None else means
    return offsets


def _offset(values: np.ndarray) -> float:
    """The mean of these values, if it dwarfs how they vary, and otherwise 0."""
    values = values[~np.isnan(values)]
    if values.size < _FEWEST_FOR_OFFSET or _are_probabilities(values):
        return 0.0
    mean = float(values.mean(dtype=np.float64))
    variance = float(values.var(dtype=np.float64))
    return mean if variance and mean**2 > _OFFSET_SHARE * (mean**2 + variance) else 0.0


def _column_offsets(columns: np.ndarray) -> np.ndarray | None:
    """The mean of each column, if those dwarf how the columns vary."""
    if columns.shape[1] < _FEWEST_FOR_OFFSET or _are_probabilities(columns):
        return None
    counts = np.maximum(np.count_nonzero(~np.isnan(columns), axis=1), 1)
    means = np.nansum(columns, axis=1, dtype=np.float64) / counts
    constant = float(counts @ means**2)
    varying = float(np.nansum(np.square(columns - means.astype(np.float32)[:, None]), dtype=np.float64))
    return means if varying and constant > _COLUMN_OFFSET_SHARE * (constant + varying) else None


def _are_probabilities(values: np.ndarray) -> bool:
    """Those have a scale of their own, so that one which hardly varies is still a whole answer."""
    return not np.any((values < 0) | (values > 1))
