"""`ChannelStats`: each channel's extremes, and a sample of rows that merges exactly."""

from __future__ import annotations

import threading

import ml_dtypes
import numpy as np

from calibrant.stats import kernels
from calibrant.stats.views import View

DEFAULT_ROWS = 1024
_ANY_KEY = np.uint64(2**64 - 1)


class ChannelStats:
    """Keeps the `capacity` rows with the smallest keys. A key hashes where a row came from, never its content.

    Rows are held as bfloat16, which halves the memory and keeps the range.
    """

    def __init__(self, capacity: int = DEFAULT_ROWS) -> None:
        self.capacity = capacity
        self.seen = 0
        self.low = self.high = np.empty(0, np.float32)
        self._keys = np.empty(0, np.uint64)
        self._rows = np.empty((0, 0), ml_dtypes.bfloat16)
        self._threshold = _ANY_KEY
        self._lock = threading.Lock()

    def update(self, view: View, array: np.ndarray, seed: int) -> None:
        """Add a contiguous float32 tensor. Several threads may do so at once."""
        if not array.size:
            return
        cube = view.by_channel(array)
        low, high = kernels.channel_extremes(cube)
        finite = np.isfinite(low).all() and np.isfinite(high).all()
        if not finite:
            usable = np.isfinite(cube)
            low, high = cube.min((0, 2), where=usable, initial=np.inf), cube.max((0, 2), where=usable, initial=-np.inf)
        count = view.row_count(array)
        numbers, keys = kernels.row_keys(np.uint64(seed), count, self._threshold)
        if not finite:
            whole = np.isfinite(view.rows(array, numbers)).all(axis=1)
            numbers, keys = numbers[whole], keys[whole]
        best = np.sort(np.argsort(keys)[: self.capacity]) if len(keys) > self.capacity else slice(None)
        self._add(count, low + 0, high + 0, keys[best], view.rows(array, numbers[best]).astype(ml_dtypes.bfloat16))

    def absorb(self, other: ChannelStats) -> None:
        if other.seen:
            self._add(other.seen, other.low, other.high, other._keys, other._rows)

    def rows(self, channels: int | None = None) -> np.ndarray:
        """The sample in an order that does not depend on how it was collected. `channels` keeps a patch's centre."""
        order, taps = np.argsort(self._keys), self._rows.shape[1] // (channels or self._rows.shape[1])
        return self._rows[order, taps // 2 :: taps].astype(np.float32)

    @property
    def sampled(self) -> int:
        return len(self._keys)

    def arrays(self) -> dict[str, np.ndarray]:
        order = np.argsort(self._keys)
        return {"low": self.low, "high": self.high, "keys": self._keys[order], "rows": self._rows[order]}

    @classmethod
    def restore(cls, capacity: int, seen: int, arrays: dict[str, np.ndarray]) -> ChannelStats:
        stats = cls(capacity)
        if len(arrays["keys"]) != len(arrays["rows"]):
            raise ValueError("a row sample is malformed")
        if seen:
            stats._add(seen, *(arrays[name] for name in ("low", "high", "keys", "rows")))
        return stats

    def __reduce__(self) -> tuple[object, ...]:
        return self.restore, (self.capacity, self.seen, self.arrays())

    def _add(self, seen: int, low: np.ndarray, high: np.ndarray, keys: np.ndarray, rows: np.ndarray) -> None:
        with self._lock:
            if not self.seen:
                self.low, self.high, self._rows = low, high, rows[:0]
            self.seen += seen
            self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
            held = len(self._keys)
            kept = np.zeros(held + len(keys), bool)
            kept[np.argsort(np.concatenate([self._keys, keys]), kind="stable")[: self.capacity]] = True
            # New rows take the places of those that drop out, so that a full sample is never copied.
            freed, new = np.flatnonzero(~kept[:held]), np.flatnonzero(kept[held:])
            for name, values in (("_keys", keys), ("_rows", rows)):
                getattr(self, name)[freed] = values[new[: len(freed)]]
                if len(new) > len(freed):
                    setattr(self, name, np.concatenate([getattr(self, name), values[new[len(freed) :]]]))
            if len(self._keys) == self.capacity:
                self._threshold = self._keys.max(initial=0)
