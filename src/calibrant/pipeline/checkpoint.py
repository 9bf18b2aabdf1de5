"""Saves statistics while they are collected, so that an interrupted run can go on."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from calibrant.data import Batch
from calibrant.errors import CalibrantError, warn
from calibrant.files import PathLike
from calibrant.stats import Statistics

_SHORTEST_INTERVAL = 2.0  # seconds
_WORK_PER_SAVE = 20  # times as long as the save itself


class Checkpoint:
    """Without a path it is never due."""

    def __init__(self, path: PathLike | None, fresh: Statistics, resume: bool) -> None:
        self._path = None if path is None else Path(path)
        self._next = time.monotonic() + _SHORTEST_INTERVAL
        self.stats = fresh
        if resume and self._path is None:
            raise CalibrantError(
                "There is nothing to resume from. Pass checkpoint= with the path of the earlier run's."
            )
        if resume and self._path and not self._path.exists():
            warn(f"There is no checkpoint at {self._path}, so calibration starts from the first batch.")
        elif resume and self._path:
            self.stats = Statistics.load(self._path)
            if (self.stats.fingerprint, self.stats.rows) != (fresh.fingerprint, fresh.rows):
                raise self._foreign("another model, other weights or another --rows")
        self.done = {batch.position: batch.digest for batch in self.stats.batches}

    def remaining(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Those not yet counted. The others must be what they were."""
        unseen = dict(self.done)
        for batch in batches:
            if batch.record.position not in unseen:
                yield batch
            elif unseen.pop(batch.record.position) != batch.record.digest:
                raise self._foreign(f"other data ({batch.record.origin} differs)")
        if unseen:
            raise self._foreign("other data or another shard")

    @property
    def due(self) -> bool:
        return self._path is not None and time.monotonic() >= self._next

    def save(self) -> None:
        if self._path is not None and self.stats.batches:
            start = time.monotonic()
            self.stats.save(self._path)
            self._next = time.monotonic() + max(_SHORTEST_INTERVAL, _WORK_PER_SAVE * (time.monotonic() - start))

    def _foreign(self, what: str) -> CalibrantError:
        return CalibrantError(f"The checkpoint {self._path} was made with {what}. Run without --resume to start again.")
