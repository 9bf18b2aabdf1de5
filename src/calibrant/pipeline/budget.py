"""`Budget`: how much accuracy a model may lose, and how large it may be."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from calibrant.errors import CalibrantError

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@dataclass(frozen=True)
class Budget:
    """With a `metric`, `max_drop` bounds the fall of that. Without, it bounds the fall of the task's own figure."""

    min_sqnr: float | None = None
    metric: Callable[[Any], float] | None = None
    max_drop: float | None = None
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.metric is not None and self.max_drop is None:
            raise CalibrantError(
                "metric and max_drop go together: a score of an InferenceSession, and how far it may fall."
            )
        if not math.isfinite(self.min_sqnr or 0) or not 0 <= (self.max_drop or 0) < math.inf:
            raise CalibrantError("min_sqnr must be a finite number of decibels, and max_drop a finite number from 0.")

    @property
    def bounds_accuracy(self) -> bool:
        return self.min_sqnr is not None or self.max_drop is not None

    @property
    def needs_samples(self) -> bool:
        """A user's own metric brings its own."""
        return self.min_sqnr is not None or (self.max_drop is not None and self.metric is None)

    def __bool__(self) -> bool:
        return self.bounds_accuracy or self.max_bytes is not None

    def allows(self, sqnr_db: float | None, drop: float | None) -> bool:
        """Whether these figures are within it. A figure that was not measured never is."""
        if self.min_sqnr is not None and (sqnr_db is None or sqnr_db < self.min_sqnr):
            return False
        # Both are shares of a few samples, which binary fractions miss by a hair.
        return self.max_drop is None or (drop is not None and drop <= self.max_drop + 1e-12)

    def __str__(self) -> str:
        parts = []
        if self.min_sqnr is not None:
            parts.append(f"an SQNR of {self.min_sqnr:g} dB")
        if self.max_drop is not None:
            parts.append(f"a drop of at most {self.max_drop:g}")
        if self.max_bytes is not None:
            parts.append(f"at most {self.max_bytes:,} bytes")
        return " and ".join(parts)


def parse_size(size: int | float | str | None) -> int | None:
    """Bytes, from their number or from a text such as "92MB" or "1.5 GiB"."""
    if size is None:
        return None
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?)\s*([kmg]i?)?b?", str(size).strip().lower())
    count = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if count < 1:
        raise CalibrantError(f"max_size is a number of bytes, or a size such as 92MB or 1.5GiB, not {size!r}.")
    return count
