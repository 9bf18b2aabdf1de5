"""Keeps a few batches for verification as the data streams by, and warns of data that will calibrate badly."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from calibrant.data import Batch
from calibrant.errors import warn
from calibrant.stats import Statistics

_KEPT = 4
_HELD_EVERY, _HELD_SAMPLES, _MOST_HELD = 8, 32, 16
_LONG_TEXT = 256  # tokens
_ENOUGH_BATCHES = 10
_ENOUGH_SAMPLES = 16
_OUTLIER = 25  # times the median batch's largest magnitude


@dataclass
class Samples:
    keep: bool
    hold_out: bool = False
    count: int = 0
    calibration: list[Batch] = field(default_factory=list)
    held_out: list[Batch] = field(default_factory=list)
    digests: set[int] = field(default_factory=set)  # of the batches passed on
    _limit: int = _KEPT  # batches of each kind; more if they are small

    def wants(self, position: int) -> bool:
        return (self.keep and position < self._limit) or self._holds(position)

    def _holds(self, position: int) -> bool:
        return self.hold_out and position in range(_HELD_EVERY - 1, _HELD_EVERY * self._limit, _HELD_EVERY)

    def sift(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The batches to calibrate on. If there turn out to be few, those held out follow at the end."""
        for batch in batches:
            position = batch.record.position
            self.count = max(self.count, position + 1)
            if not position and np.size(batch.feed.get("input_ids", 0)) < _LONG_TEXT:
                self._limit = min(max(_HELD_SAMPLES // batch.record.samples, _KEPT), _MOST_HELD)
            if self._holds(position):
                self.held_out.append(batch)
                continue
            self.calibration += [batch] * self.wants(position)
            self.digests.add(batch.record.digest)
            yield batch
        if self.count < _ENOUGH_BATCHES:
            returned, self.held_out = self.held_out, []
            yield from returned

    def top_up(self, unused: Iterable[Batch]) -> None:
        """Hold out more, from the data that calibration left over."""
        self.held_out += islice(unused, max(self._limit - len(self.held_out), 0) if self.hold_out else 0)

    def set_aside(self, batches: Iterable[Batch]) -> None:
        """Keep the start of data that is not needed for calibration."""
        self.held_out = list(islice(batches, _MOST_HELD if self.keep else 0))


def warn_about_data(
    stats: Statistics, inputs: Iterable[str], held_out: Sequence[Batch] = (), whole: bool = True
) -> None:
    """`whole` is false for a shard, which may well be small."""
    records = {(record.position, record.digest): record for record in stats.batches}
    silent = [record.origin for record in records.values() if record.silent]
    if silent and len(silent) == len(records):
        warn(f"The data is all zeros, from {silent[0]} on, so no range can be found. Give real samples.")
    elif silent:
        warn(f"{len(silent)} of {len(records)} batches are all zeros, the first being {silent[0]}. Check the data.")
    count = sum(record.samples for record in records.values())
    if whole and 0 < count < _ENOUGH_SAMPLES:
        warn(f"Too few samples: ranges from only {count} may not hold on other data. Give about a hundred.")
    for name in (name for name in inputs if name in stats and records):
        updates = stats[name]._ordered_updates()
        peaks = [
            (max(-u.low, u.high), records[u.position, u.digest].origin)
            for u in updates
            if (u.position, u.digest) in records
        ]
        peaks += [(float(np.abs(batch.feed[name]).max(initial=0)), batch.record.origin) for batch in held_out]
        peaks = sorted(peak for peak in peaks if peak[0])
        if len(peaks) > 1 and peaks[-1][0] > _OUTLIER * (usual := peaks[min(len(peaks) // 2, len(peaks) - 2)][0]):
            warn(
                f"{peaks[-1][1]} is an outlier: input {name!r} reaches {peaks[-1][0]:.3g} there, against {usual:.3g} "
                "in a typical batch. It can widen every range; remove it unless such input is real."
            )
