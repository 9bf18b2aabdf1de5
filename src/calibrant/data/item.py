"""What every source yields: an item, whose arrays tell their shape at once and are read only when needed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.data.sample import Sample
from calibrant.data.spec import InputSpec
from calibrant.errors import CalibrantError

MAX_BATCH_BYTES = 16 << 30


@dataclass(frozen=True)
class Lazy:
    shape: tuple[int, ...]
    read: Callable[[int, int], np.ndarray]  # a range along the first axis; a scalar reads as one row

    @classmethod
    def of(cls, array: Any) -> Lazy:
        """Wrap anything that has a shape and can be sliced."""
        shape = tuple(array.shape)
        return cls(shape, lambda start, stop: np.asarray(array[start:stop] if shape else array[()]))

    def whole(self) -> np.ndarray:
        return self.read(0, self.shape[0] if self.shape else 1).reshape(self.shape)

    def rows(self, start: int, stop: int) -> Lazy:
        return Lazy((stop - start, *self.shape[1:]), lambda a, b: self.read(start + a, start + b))

    def entry(self, index: int) -> Lazy:
        """One entry of the first axis, without that axis."""
        shape = self.shape[1:]
        return Lazy(shape, lambda a, b: np.atleast_1d(self.read(index, index + 1).reshape(shape))[a:b])

    def with_batch_axis(self) -> Lazy:
        return Lazy((1, *self.shape), lambda a, b: self.whole()[None][a:b])


@dataclass(frozen=True)
class Item:
    origin: str
    arrays: Mapping[str, Any] | Sequence[Any]
    samples: Sequence[Sample] = ()  # where the reader knows more about them than their position


def as_lazy(value: Any, name: str, origin: str) -> Lazy:
    if isinstance(value, Lazy):
        return value
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    try:
        return Lazy.of(np.array(value))  # a copy, since a loader may fill the same buffer again
    except (ValueError, TypeError) as error:
        raise CalibrantError(f"{origin}: input {name!r} is not an array ({error}). Pad it to one shape.") from error


def named(item: Item, specs: Sequence[InputSpec], optional: Callable[[InputSpec], bool]) -> dict[str, Lazy]:
    """The item's arrays by input name. Labels and other extras are dropped."""
    arrays = item.arrays
    required = [spec for spec in specs if not optional(spec)]
    if not isinstance(arrays, Mapping) and arrays and isinstance(arrays[0], Mapping):
        arrays = arrays[0]
    if isinstance(arrays, Mapping):
        nested = {key: value for part in arrays.values() if isinstance(part, Mapping) for key, value in part.items()}
        given = {**nested, **arrays}
        unnamed = set(given) == {f"arr_{i}" for i in range(len(given))}
        if not any(spec.name in given for spec in specs) and (unnamed or len(given) == len(required) == 1):
            keys = sorted(given, key=lambda key: (len(str(key)), str(key)))
            given = {spec.name: given[key] for spec, key in zip(required, keys, strict=False)}
    else:
        listed = specs if len(arrays) >= len(specs) else required
        given = {spec.name: value for spec, value in zip(listed, arrays, strict=False)}
    for spec in required:
        if spec.name not in given:
            held = ", ".join(map(repr, list(given)[:12])) or "nothing"
            raise CalibrantError(
                f"{item.origin} lacks the model's input {spec.name!r}; it holds {held}. Add that input."
            )
    return {spec.name: as_lazy(given[spec.name], spec.name, item.origin) for spec in specs if spec.name in given}
