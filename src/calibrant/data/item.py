"""What every reader yields: an item, whose arrays tell their shape at once and are read only when needed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.data.sample import Sample
from calibrant.errors import CalibrantError

MAX_BATCH_BYTES = 16 << 30


@dataclass(frozen=True)
class Lazy:
    """An array that has not been read yet."""

    shape: tuple[int, ...]
    read: Callable[[int, int], np.ndarray]  # a range along the first axis; a scalar reads as one row

    @classmethod
    def of(cls, array: Any) -> Lazy:
        """Wrap anything that has a shape and can be sliced."""
        shape = tuple(array.shape)
        if not shape:
            return cls(shape, lambda start, stop: np.asarray(array[()]))
        return cls(shape, lambda start, stop: np.asarray(array[start:stop]))

    def whole(self) -> np.ndarray:
        count = self.shape[0] if self.shape else 1
        return self.read(0, count).reshape(self.shape)

    def rows(self, start: int, stop: int) -> Lazy:
        return Lazy((stop - start, *self.shape[1:]), lambda first, last: self.read(start + first, start + last))

    def entry(self, index: int) -> Lazy:
        """One entry of the first axis, without that axis. It is read once, however it is cut."""
        shape = self.shape[1:]

        @cache
        def values() -> np.ndarray:
            return np.atleast_1d(self.read(index, index + 1).reshape(shape))

        return Lazy(shape, lambda start, stop: values()[start:stop])

    def with_batch_axis(self) -> Lazy:
        return Lazy((1, *self.shape), lambda start, stop: self.whole()[None][start:stop])


@dataclass(frozen=True)
class Item:
    """One file, record or element of an iterable. It may hold one sample, a batch or a stack of batches."""

    origin: str
    arrays: Mapping[str, Any] | Sequence[Any]  # by name, or in the order of the model's inputs
    samples: Sequence[Sample] = ()  # where the reader knows more about them than their position
    file: Path | None = None
    is_whole_set: bool = False  # all of the data is in this item, so it need not be meant as one batch
    is_labelled: bool = False  # the reader has put the data's own labels in `samples`


def as_lazy(value: Any, name: str, origin: str, copy: bool = True) -> Lazy:
    """An array, a tensor or nested lists as a `Lazy`. It is copied since a loader may fill the same buffer again."""
    if isinstance(value, Lazy):
        return value
    if hasattr(value, "detach"):
        value = _from_torch(value)
    try:
        return Lazy.of(np.array(value) if copy else np.asarray(value))
    except (ValueError, TypeError) as error:
        raise CalibrantError(f"{origin}: input {name!r} is not an array ({error}). Pad it to one shape.") from error


def _from_torch(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if "bfloat16" in str(tensor.dtype):
        tensor = tensor.float()
    return tensor.numpy()
