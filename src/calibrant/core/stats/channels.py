"""`ChannelStats`: each channel's extremes, and a sample of rows that merges exactly.

Every row gets a random key, and the rows with the smallest keys are kept (bottom-k sampling; Cohen and Kaplan 2007).
A key is a hash of where the row came from, so the sample is the same for any order and any sharding. It is never a
hash of the row's content, which would keep either all copies of a repeated row or none.
"""

from __future__ import annotations

import threading

import ml_dtypes
import numpy as np

from calibrant.core.stats import kernels
from calibrant.core.stats.views import View

DEFAULT_ROWS = 1024  # more rows steady the choices made from them, and cost two bytes for each value
_LARGEST_KEY = np.uint64(2**64 - 1)


class ChannelStats:
    """What is kept of one view of a tensor. Several threads may add to it at once.

    Args:
        capacity: The most rows to keep. They are held as bfloat16, which halves the memory and keeps the range.

    Attributes:
        seen: The number of rows that the sample was drawn from.
        low: Each channel's lowest finite value, over all rows seen.
        high: Each channel's highest.
        next_low: What `low` would be without the batch that set it; infinite after only one batch.
        next_high: Likewise for `high`.
    """

    def __init__(self, capacity: int = DEFAULT_ROWS) -> None:
        self.capacity = capacity
        self.seen = 0
        self.low = np.empty(0, np.float32)
        self.high = np.empty(0, np.float32)
        self.next_low = np.empty(0, np.float32)
        self.next_high = np.empty(0, np.float32)
        self._keys = np.empty(0, np.uint64)
        self._rows = np.empty((0, 0), ml_dtypes.bfloat16)
        self._largest_useful_key = _LARGEST_KEY
        self._shares_sample = False
        self._lock = threading.Lock()

    def update(self, view: View, array: np.ndarray, seed: int) -> None:
        """Add a tensor. Rows that hold NaN or infinity are never sampled.

        Args:
            view: How to cut it into rows.
            array: The tensor, as contiguous float32.
            seed: A 64-bit hash of where it came from, which gives its rows their keys.
        """
        if not array.size:
            return
        cube = view.by_channel(array)
        count = view.row_count(array)
        keys = np.empty(count, np.uint64)
        kernels.row_keys(np.uint64(seed), keys)
        numbers = np.flatnonzero(keys <= self._largest_useful_key)

        low, high = kernels.channel_extremes(cube)
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            is_finite = np.isfinite(cube)
            low = cube.min((0, 2), where=is_finite, initial=np.inf)
            high = cube.max((0, 2), where=is_finite, initial=-np.inf)
            numbers = numbers[np.isfinite(view.rows(array, numbers)).all(axis=1)]

        if len(numbers) > self.capacity:
            numbers = np.sort(numbers[np.argsort(keys[numbers])[: self.capacity]])
        rows = view.rows(array, numbers).astype(ml_dtypes.bfloat16)
        # Adding zero turns -0.0 into 0.0, so that the order of the batches cannot show.
        self._add(count, {"low": low + 0, "high": high + 0, "keys": keys[numbers], "rows": rows})

    def absorb(self, other: ChannelStats) -> None:
        """Add what another kept of other batches."""
        if other.seen:
            self._add(other.seen, other._extremes() | {"keys": other._keys, "rows": other._rows})

    def copy(self) -> ChannelStats:
        """Equal statistics that change apart from these. The two share their rows until one of them does change."""
        twin = ChannelStats(self.capacity)
        with self._lock:
            self._shares_sample = True
            vars(twin).update(vars(self), _lock=threading.Lock())
        return twin

    def rows(self, channels: int | None = None) -> np.ndarray:
        """The sampled rows as float32, in an order that does not depend on how they were collected.

        Args:
            channels: The number of channels. If it is given, only the centre tap of each patch is returned.
        """
        taps = self._rows.shape[1] // channels if channels else 1
        return self._rows[np.argsort(self._keys), taps // 2 :: taps].astype(np.float32)

    @property
    def sampled(self) -> int:
        """The number of rows kept."""
        return len(self._keys)

    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays that files hold, which do not depend on how the rows were collected."""
        order = np.argsort(self._keys)
        return self._extremes() | {"keys": self._keys[order], "rows": self._rows[order]}

    @classmethod
    def restore(cls, capacity: int, seen: int, arrays: dict[str, np.ndarray]) -> ChannelStats:
        """The statistics with this `capacity`, `seen` and `arrays()`."""
        if len(arrays["keys"]) != len(arrays["rows"]):
            raise ValueError("a row sample is malformed")
        stats = cls(capacity)
        if seen:
            stats._add(seen, arrays)
        return stats

    def __reduce__(self) -> tuple[object, ...]:
        return self.restore, (self.capacity, self.seen, self.arrays())

    def _extremes(self) -> dict[str, np.ndarray]:
        return {"low": self.low, "high": self.high, "next_low": self.next_low, "next_high": self.next_high}

    def _add(self, seen: int, arrays: dict[str, np.ndarray]) -> None:
        """`arrays` are named as those of `arrays()`. A single batch has no next extremes."""
        low, high, rows = arrays["low"], arrays["high"], arrays["rows"]
        with self._lock:
            if not self.seen:
                self.low = self.next_low = np.full_like(low, np.inf)
                self.high = self.next_high = np.full_like(high, -np.inf)
                self._rows = np.empty((0, rows.shape[1]), ml_dtypes.bfloat16)
            self.seen += seen
            self.next_low = np.minimum(
                np.minimum(self.next_low, arrays.get("next_low", np.inf)), np.maximum(self.low, low)
            )
            self.next_high = np.maximum(
                np.maximum(self.next_high, arrays.get("next_high", -np.inf)), np.minimum(self.high, high)
            )
            self.low = np.minimum(self.low, low)
            self.high = np.maximum(self.high, high)
            self._keep_smallest_keys(arrays["keys"], rows)

    def _keep_smallest_keys(self, keys: np.ndarray, rows: np.ndarray) -> None:
        if self._shares_sample:
            self._keys = self._keys.copy()
            self._rows = self._rows.copy()
            self._shares_sample = False
        held = len(self._keys)
        is_kept = np.zeros(held + len(keys), bool)
        is_kept[np.argsort(np.concatenate([self._keys, keys]), kind="stable")[: self.capacity]] = True

        # New rows take the places of those that drop out, so that a full sample is not copied for every batch.
        free_places = np.flatnonzero(~is_kept[:held])
        replacing, appended = np.split(np.flatnonzero(is_kept[held:]), [len(free_places)])
        self._keys[free_places] = keys[replacing]
        self._rows[free_places] = rows[replacing]
        if len(appended):
            self._keys = np.concatenate([self._keys, keys[appended]])
            self._rows = np.concatenate([self._rows, rows[appended]])
        if len(self._keys) == self.capacity:
            self._largest_useful_key = self._keys.max(initial=0)
