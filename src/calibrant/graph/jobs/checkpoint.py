"""Saves statistics while they are collected, so that an interrupted run can go on."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from calibrant.core.stats import Collector, Statistics
from calibrant.data import Batch
from calibrant.errors import CalibrantError, warn
from calibrant.support.files import PathLike

_SHORTEST_INTERVAL = 2.0  # seconds
_WORK_PER_SAVE = 20  # times as long as the save itself, so that saving takes a twentieth of the run


class Checkpoint:
    """Where progress is saved. What is there already is gone on from. Without a path it is never due."""

    def __init__(self, path: PathLike | None = None, resume: bool = False) -> None:
        if resume and path is None:
            raise CalibrantError(
                "There is nothing to resume from. Pass checkpoint= with the path of the earlier run's."
            )
        self._path = None if path is None else Path(path)
        self._resume = resume
        self._was_given = self._holds_progress
        self._next_save = time.monotonic() + _SHORTEST_INTERVAL

    def fingerprint(self) -> str | None:
        """The fingerprint of the model which the run to resume was made for."""
        if self._holds_progress:
            assert self._path
            return Statistics.load(self._path).fingerprint
        return None

    def start(self, fingerprint: str, rows: int) -> Collector:
        """A collector that holds what the earlier run counted, if there is one to resume."""
        collector = Collector(fingerprint, rows)
        if not self._holds_progress:
            if self._resume:
                warn(f"There is no checkpoint at {self._path}, so calibration starts from the first batch.")
            return collector
        assert self._path
        saved = Statistics.load(self._path)
        if (saved.fingerprint, saved.rows) != (fingerprint, rows):
            raise self._foreign("another model, other weights or another --rows")
        collector.absorb(saved)
        return collector

    def remaining(self, batches: Iterable[Batch], done: dict[int, int]) -> Iterator[Batch]:
        """The batches not yet counted. `done` has the digests of the others by position, which must still hold."""
        unseen = dict(done)
        for batch in batches:
            if batch.record.position not in unseen:
                yield batch
            elif unseen.pop(batch.record.position) != batch.record.digest:
                raise self._foreign(f"other data ({batch.record.origin} differs)")
        if unseen:
            raise self._foreign("other data or another shard")

    @property
    def due(self) -> bool:
        return self._path is not None and time.monotonic() >= self._next_save

    def save(self, stats: Statistics) -> None:
        if self._path is None or not stats.batches:
            return
        start = time.monotonic()
        stats.save(self._path)
        end = time.monotonic()
        self._next_save = end + max(_SHORTEST_INTERVAL, _WORK_PER_SAVE * (end - start))

    def finish(self, is_saved: bool) -> None:
        """Remove it, so that the next run does not take it for its own. One that was given stays until `is_saved`."""
        if self._path is not None and self._path.is_file() and (is_saved or not self._was_given):
            self._path.unlink()

    @property
    def _holds_progress(self) -> bool:
        return self._path is not None and self._path.is_file() and self._path.stat().st_size > 0

    def _foreign(self, what: str) -> CalibrantError:
        return CalibrantError(
            f"The checkpoint {self._path} was made with {what}. Repeat its run to finish it, or delete it to start "
            "again."
        )
