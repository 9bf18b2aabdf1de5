"""Splits the data once, as it streams by: most sets the ranges, and a few batches are kept for later steps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from calibrant.data import Batch
from calibrant.pipeline.walk import WalkBatches

# One batch in three is held out: of a hundred samples, enough are left for ranges, and the verdict rests on thirty.
_HELD_EVERY = 3
_FEWEST_TO_CALIBRATE = 16  # samples; with fewer, none can be spared
_TOKENS_OF_A_SAMPLE = 128

# What is kept in memory, and run again for each measurement: of held-out batches, and half as many for tuning.
_MOST_SAMPLES = 256
_MOST_TOKENS = 8192
_MOST_BYTES = 256 << 20
_FEWEST_BATCHES = 4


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
        self._limit = _FEWEST_BATCHES  # of held-out batches; the first batch's size sets it
        self._tuning: list[Batch] = []
        self._held_out: list[Batch] = []
        self._calibrated: set[int] = set()
        self._calibrated_samples = 0

    def must_see(self, position: int) -> bool:
        """Whether `sift` needs this batch. One that it does not need can be left for a worker to read."""
        return self._tunes_on(position) or self._holds(position) or self._walk_wants_more() or self._has_too_few()

    def sift(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The batches to calibrate on. If there turn out to be too few, those held out follow at the end."""
        for batch in batches:
            if batch.record.position == 0:
                self._limit = _batches_to_keep(batch)
            if self._holds(batch.record.position):
                self._held_out.append(batch)
            else:
                yield self._for_calibration(batch)
        if self._has_too_few():
            returned = self._held_out
            self._held_out = []
            yield from map(self._for_calibration, returned)

    def skim(self, batches: Iterable[Batch]) -> None:
        """In place of `sift`, where nothing is observed: read only as far as the walk and verification need."""
        unread = iter(batches)
        if self._walk is None:
            for first in islice(unread, 1 if self._keep else 0):
                self._held_out = [first, *islice(unread, _batches_to_keep(first) - 1)]
            return
        for _ in self.sift(unread):
            if not self._walk_wants_more():
                break
        if self._hold_out:
            self._held_out += islice(unread, self._limit - len(self._held_out))

    def split(self) -> Split:
        walking = self._walk.batches if self._walk else ()
        return Split(tuple(self._tuning), tuple(walking), tuple(self._held_out), frozenset(self._calibrated))

    def _for_calibration(self, batch: Batch) -> Batch:
        if self._tunes_on(batch.record.position):
            self._tuning.append(batch)
        if self._walk:
            self._walk.offer(batch)
        self._calibrated.add(batch.record.digest)
        self._calibrated_samples += _sample_count(batch)
        return batch

    def _tunes_on(self, position: int) -> bool:
        return self._keep and position < max(self._limit // 2, _FEWEST_BATCHES)

    def _holds(self, position: int) -> bool:
        return self._hold_out and position in range(1, _HELD_EVERY * self._limit, _HELD_EVERY)

    def _has_too_few(self) -> bool:
        return self._hold_out and self._calibrated_samples < _FEWEST_TO_CALIBRATE

    def _walk_wants_more(self) -> bool:
        return self._walk is not None and self._walk.wants_more


def _tokens(batch: Batch) -> int:
    return np.size(batch.feed.get("input_ids", ()))


def _sample_count(batch: Batch) -> int:
    """A long text says as much as several samples."""
    return max(batch.record.samples, _tokens(batch) // _TOKENS_OF_A_SAMPLE)


def _batches_to_keep(first: Batch) -> int:
    size = sum(array.nbytes for array in first.feed.values())
    limits = [_MOST_SAMPLES // first.record.samples, _MOST_TOKENS // (_tokens(first) or 1), _MOST_BYTES // (size or 1)]
    return max(min(limits), _FEWEST_BATCHES)
