"""Splits the data once, as it streams by: most sets the ranges, and a few batches are kept for later steps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from calibrant.data import Batch
from calibrant.pipeline.walk import WalkBatches

_HELD_EVERY = 8  # one batch in this many is held out
# Of each kind, enough batches for this many samples are kept, within these bounds.
_KEPT_SAMPLES = 32
_FEWEST_KEPT = 4
_MOST_KEPT = 16
_LONG_TEXT = 256  # tokens in a batch; such a batch says as much as many samples
_ENOUGH_BATCHES = 10  # with fewer, none can be spared from calibration


@dataclass(frozen=True)
class Split:
    """The batches that are kept in memory."""

    tuning: tuple[Batch, ...] = ()  # calibrated on, and then used to steer decisions
    walking: tuple[Batch, ...] = ()  # calibrated on, and used by the walk over blocks
    held_out: tuple[Batch, ...] = ()  # only reported on
    calibrated: frozenset[int] = frozenset()  # the digests of the batches that were passed on


class Splitter:
    """Goes by position alone, so that the split is the same however the batches are spread over workers."""

    def __init__(self, keep: bool = False, hold_out: bool = False, walk: WalkBatches | None = None) -> None:
        self._keep = keep
        self._hold_out = hold_out
        self._walk = walk
        self._limit = _FEWEST_KEPT
        self._count = 0
        self._tuning: list[Batch] = []
        self._held_out: list[Batch] = []
        self._calibrated: set[int] = set()

    def must_see(self, position: int) -> bool:
        """Whether `sift` needs this batch. One that it does not need can be left for a worker to read."""
        self._count = max(self._count, position + 1)
        return self._tunes_on(position) or self._holds(position) or self._walk_wants_more()

    def sift(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The batches to calibrate on. If there turn out to be few, those held out follow at the end."""
        for batch in batches:
            position = batch.record.position
            self._count = max(self._count, position + 1)
            if position == 0 and np.size(batch.feed.get("input_ids", 0)) < _LONG_TEXT:
                self._limit = min(max(_KEPT_SAMPLES // batch.record.samples, _FEWEST_KEPT), _MOST_KEPT)
            if self._holds(position):
                self._held_out.append(batch)
            else:
                yield self._for_calibration(batch)
        while self._count < _ENOUGH_BATCHES and self._held_out:
            yield self._for_calibration(self._held_out.pop(0))

    def skim(self, batches: Iterable[Batch]) -> None:
        """In place of `sift`, where nothing is observed: read only as far as the walk and verification need."""
        unread = iter(batches)
        if self._walk is None:
            self._held_out += islice(unread, _MOST_KEPT if self._keep else 0)
            return
        for _ in self.sift(unread):
            if not self._walk_wants_more():
                break
        if self._hold_out:
            self._held_out += islice(unread, max(self._limit - len(self._held_out), 0))

    def split(self) -> Split:
        walking = self._walk.batches if self._walk else ()
        return Split(tuple(self._tuning), tuple(walking), tuple(self._held_out), frozenset(self._calibrated))

    def _for_calibration(self, batch: Batch) -> Batch:
        if self._tunes_on(batch.record.position):
            self._tuning.append(batch)
        if self._walk:
            self._walk.offer(batch)
        self._calibrated.add(batch.record.digest)
        return batch

    def _tunes_on(self, position: int) -> bool:
        return self._keep and position < self._limit and not self._holds(position)

    def _holds(self, position: int) -> bool:
        return self._hold_out and position in range(_HELD_EVERY - 1, _HELD_EVERY * self._limit, _HELD_EVERY)

    def _walk_wants_more(self) -> bool:
        return self._walk is not None and self._walk.wants_more
