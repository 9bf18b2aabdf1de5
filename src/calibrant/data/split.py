"""Splits the data once, as it streams by: most sets the ranges, and a few batches are kept for later steps.

Each kept part is a `Draw` from all of the data. The held-out batches have the highest keys, and the parts that are
calibrated on have the lowest. Graphs and language models share this split.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibrant.data import Batch, Data, InputSpec, batches
from calibrant.data.drawing import Draw
from calibrant.data.sources import can_be_read_again
from calibrant.errors import warn

# One batch in three is held out: of a hundred samples, enough are left for ranges, and the verdict rests on thirty.
_HELD_EVERY = 3
_FEWEST_TO_CALIBRATE = 16  # samples; with fewer, none can be spared
_TOKENS_OF_A_SAMPLE = 128

# What is kept in memory, and run again for each measurement: of held-out batches, and as much for tuning.
_MOST_SAMPLES = 256
_MOST_TOKENS = 8192
_MOST_BYTES = 256 << 20
_FEWEST_BATCHES = 4
_MORE_FOR_A_BUDGET = 8  # times the samples and tokens, since a fine budget can be shown only on many

_MOST_SKIMMED = 2048  # batches that are looked at where none is observed; a stream may well be endless

Share = Callable[[Batch], float]
"""How much of what a step needs one batch gives."""


@dataclass(frozen=True)
class Split:
    """The batches that are kept in memory, in the order of the data."""

    tuning: tuple[Batch, ...] = ()  # calibrated on, and then used to steer decisions
    walking: tuple[Batch, ...] = ()  # calibrated on, and used by the walk
    held_out: tuple[Batch, ...] = ()  # only reported on
    calibrated: frozenset[int] = frozenset()  # the digests of the batches that were calibrated on


class Splitter:
    """Goes by position alone, so that the split is the same however the batches are spread over workers.

    Args:
        keep: Keep some of the batches that are calibrated on, to run the quantized model on.
        hold_out: Keep others away from calibration.
        walk_share: If there is a walk, the share of its input that a batch gives.
        for_budget: Keep enough to show a budget on accuracy.
        fewest: The samples that must be left to calibrate on, or else none is held out.
    """

    def __init__(
        self,
        keep: bool = False,
        hold_out: bool = False,
        walk_share: Share | None = None,
        for_budget: bool = False,
        fewest: int = _FEWEST_TO_CALIBRATE,
    ) -> None:
        self._keep = keep
        self._hold_out = hold_out
        self._walk_share = walk_share
        self._fewest = fewest
        self._room = _MORE_FOR_A_BUDGET if for_budget else 1
        self._tuning: Draw[Batch] = Draw()
        self._walking: Draw[Batch] = Draw()
        self._held_out: Draw[Batch] = Draw(from_the_top=True)
        self._length = 0  # of the data so far, in batches
        self._calibrated: set[int] = set()
        self._calibrated_samples = 0

    def must_see(self, position: int) -> bool:
        """Whether `sift` needs this batch. One that it does not need can be left unread, or to a worker."""
        self._length = max(self._length, position + 1)
        return (
            (self._keep and self._tuning.wants(position))
            or (self._walk_share is not None and self._walking.wants(position))
            or (self._hold_out and (self._held_out.wants(position) or self._has_too_few()))
        )

    def sift(self, stream: Iterable[Batch]) -> Iterator[Batch]:
        """The batches to calibrate on. One that might be held out follows as soon as it is clear that it is not."""
        for batch in stream:
            position = batch.record.position
            self._length = max(self._length, position + 1)
            released = self._held_out.offer(position, batch, self._share(batch)) if self._hold_out else [batch]
            yield from map(self._for_calibration, released)
        yield from map(self._for_calibration, self._held_out.shrink_to(round(self._length / _HELD_EVERY)))
        if self._has_too_few():
            yield from map(self._for_calibration, self._held_out.shrink_to(0))

    def skim(self, stream: Iterable[Batch]) -> None:
        """In place of `sift`, where nothing is observed. Only the walk's batches are then calibrated on."""
        if self._walk_share is not None:
            for _ in self.sift(stream):
                pass
            self._calibrated = {batch.record.digest for batch in self._walking.items}
        elif self._keep:
            for batch in stream:
                self._tuning.offer(batch.record.position, batch, self._share(batch))

    def split(self) -> Split:
        parts = (self._tuning, self._walking, self._held_out)
        tuning, walking, held_out = (tuple(part.items) for part in parts)
        if not self._calibrated:
            return Split(held_out=tuning)
        return Split(tuning, walking, held_out, frozenset(self._calibrated))

    def _for_calibration(self, batch: Batch) -> Batch:
        position = batch.record.position
        if self._keep:
            self._tuning.offer(position, batch, self._share(batch))
        if self._walk_share:
            self._walking.offer(position, batch, self._walk_share(batch))
        self._calibrated.add(batch.record.digest)
        # A long text says as much as several samples.
        self._calibrated_samples += max(batch.record.samples, _tokens(batch) // _TOKENS_OF_A_SAMPLE)
        return batch

    def _share(self, batch: Batch) -> float:
        """Of the room for the held-out batches, or for those that are tuned on."""
        size = sum(array.nbytes for array in batch.feed.values())
        if batch.passage:
            size *= len(batch.passage.calls)
        counted = max(batch.record.samples / _MOST_SAMPLES, _tokens(batch) / _MOST_TOKENS) / self._room
        return min(max(counted, size / _MOST_BYTES), 1 / _FEWEST_BATCHES)

    def _has_too_few(self) -> bool:
        return self._calibrated_samples < self._fewest


def skimmed_batches(
    data: Data, specs: Sequence[InputSpec], wanted: Callable[[int], bool] | None = None
) -> Iterator[Batch]:
    """The batches for `Splitter.skim` to draw from. A large corpus is thinned evenly, and a stream is cut off."""
    if data.max_batches or can_be_read_again(data):
        return batches(replace(data, max_batches=data.max_batches or _MOST_SKIMMED), specs, wanted)

    def is_wanted(position: int) -> bool:
        if position == _MOST_SKIMMED - 1:
            warn(
                f"Only the first {_MOST_SKIMMED:,} batches of the stream are drawn from. If it is sorted, shuffle it "
                "or give it as a list or a file."
            )
        return wanted is None or wanted(position)

    return batches(data, specs, is_wanted, stop=_MOST_SKIMMED)


def _tokens(batch: Batch) -> int:
    return np.size(batch.feed.get("input_ids", ()))
