"""Holds the activations at a cut through a model: in memory up to a budget, and on disk beyond it."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.errors import CalibrantError

Live = Mapping[str, Any]
"""One batch's values at a cut through the model, by name. Looking an array up may read it from disk."""


@dataclass(frozen=True)
class _OnDisk:
    path: Path


class Store:
    """The memory and the folder that several `Activations` share."""

    def __init__(self, folder: Path, memory_budget: int) -> None:
        self._folder = folder
        self._free_bytes = memory_budget
        self._lock = threading.Lock()

    def put(self, value: Any) -> Any:
        """What to hold in the value's place."""
        size = _size(value)
        with self._lock:
            if size <= self._free_bytes:
                self._free_bytes -= size
                return value
        path = self._folder / f"{uuid.uuid4().hex}.npy"
        try:
            np.save(path, value)
        except OSError as error:
            raise CalibrantError(
                f"Cannot write activations to {self._folder.parent}: {error}. Free some space, or set TMPDIR."
            ) from error
        return _OnDisk(path)

    def free(self, held: Any) -> None:
        if isinstance(held, _OnDisk):
            with suppress(PermissionError):  # Windows keeps a file that is still mapped; it goes with the folder
                held.path.unlink()
            return
        with self._lock:
            self._free_bytes += _size(held)


class Activations(Mapping[str, Any]):
    """One batch's live values, by name. One that was spilled is mapped each time that it is looked up."""

    def __init__(self, store: Store, feed: Mapping[str, Any]) -> None:
        self._store = store
        self._feed = dict(feed)  # the batch holds these anyway, so they cost nothing
        self._held: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._held:
            return self._feed[name]
        held = self._held[name]
        return np.asarray(np.load(held.path, mmap_mode="c")) if isinstance(held, _OnDisk) else held

    def __contains__(self, name: object) -> bool:
        return name in self._held or name in self._feed

    def __iter__(self) -> Iterator[str]:
        return iter(self._feed | self._held)

    def __len__(self) -> int:
        return len(self._feed | self._held)

    def add(self, name: str, value: Any) -> None:
        """One more value, or a new one for this name."""
        self.advance({name: value}, kept={name, *self._held})

    def advance(self, added: Mapping[str, Any], kept: Collection[str]) -> None:
        """Move to the next cut, where only the `kept` of the old and the added values are live."""
        for name in list(self._held):
            if name not in kept or name in added:
                self._store.free(self._held.pop(name))
        for name, value in added.items():
            if name in kept:
                self._held[name] = self._store.put(value)


def _size(value: Any) -> int:
    """The bytes that spilling would free. Only arrays of NumPy's own number types can be spilled."""
    is_plain_array = isinstance(value, np.ndarray) and value.dtype.kind in "fiub" and value.dtype.isbuiltin == 1
    return value.nbytes if is_plain_array else 0
