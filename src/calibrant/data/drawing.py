"""Draws a part of the data from all of it, in one pass and without knowing its length.

Each position has a key, the fractional part of position times the golden ratio (Fibonacci hashing; Knuth, The Art of
Computer Programming, 6.4). A draw takes the positions with the lowest keys, or the highest. However many it takes, of
however many, they are spread almost evenly, so sorted data gives what shuffled data gives. The key depends on nothing
but the position, so shards and workers agree on a draw without talking to each other.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")

_KEYS = 1 << 64
_GOLDEN_STEP = 0x9E3779B97F4A7C15  # _KEYS over the golden ratio
_WHOLE = 1 << 40  # shares are summed as integers, so that their order cannot change the sum


def key_of(position: int) -> int:
    """The first position has the lowest key."""
    return position * _GOLDEN_STEP % _KEYS


def drawn_positions(count: int, among: int) -> frozenset[int]:
    """The `count` positions with the lowest keys, of the first `among`."""
    return frozenset(heapq.nsmallest(count, range(among), key=key_of))


class Draw(Generic[T]):
    """Keeps the fewest items, from the lowest key up, whose shares add up to 1. The order of the offers does not show.

    Args:
        from_the_top: Go from the highest key down. Such a draw stays clear of the others for as long as possible.
    """

    def __init__(self, from_the_top: bool = False) -> None:
        self._sign = 1 if from_the_top else -1
        self._heap: list[tuple[int, int, int, T]] = []  # its first entry is the next to be let go
        self._total = 0

    def __len__(self) -> int:
        return len(self._heap)

    @property
    def items(self) -> list[T]:
        """In the order of their positions."""
        return [item for _, _, _, item in sorted(self._heap, key=lambda entry: entry[1])]

    def wants(self, position: int) -> bool:
        """Whether the item at this position would be kept, at least for now."""
        return self._total < _WHOLE or self._sign * key_of(position) > self._heap[0][0]

    def offer(self, position: int, item: T, share: float) -> list[T]:
        """Offer an item that makes up this share of what is needed. Returns the items that are not kept after all."""
        weight = math.ceil(share * _WHOLE)
        heapq.heappush(self._heap, (self._sign * key_of(position), position, weight, item))
        self._total += weight
        released = []
        while self._total - self._heap[0][2] >= _WHOLE:
            released.append(self._release())
        return released

    def shrink_to(self, count: int) -> list[T]:
        """Keep no more than this many items, and return the others."""
        return [self._release() for _ in range(len(self) - count)]

    def _release(self) -> T:
        _, _, weight, item = heapq.heappop(self._heap)
        self._total -= weight
        return item


def draw(items: Iterable[T], count: int) -> list[T]:
    """This many of the items, from all over them and in their order."""
    drawn: Draw[T] = Draw()
    for position, item in enumerate(items):
        drawn.offer(position, item, 1 / count)
    return drawn.items
