"""Warns of data that will calibrate badly."""

from collections.abc import Iterable, Sequence

import numpy as np

from calibrant.core.stats import Statistics
from calibrant.core.stats.activation import updates_of
from calibrant.data import Batch
from calibrant.errors import warn

_ENOUGH_SAMPLES = 16
_OUTLIER = 25  # times the median batch's largest magnitude


def warn_about_data(
    stats: Statistics, inputs: Iterable[str], held_out: Sequence[Batch] = (), is_shard: bool = False
) -> None:
    """Check the batches that the statistics record. A shard may well be small."""
    if not stats.batches:
        return
    _warn_of_silence(stats)
    count = sum(record.samples for record in stats.batches)
    if count < _ENOUGH_SAMPLES and not is_shard:
        warn(f"Too few samples: ranges from only {count} may not hold on other data. Give about a hundred.")
    for name in inputs:
        if name in stats:
            _warn_of_outlier(stats, name, held_out)


def _warn_of_silence(stats: Statistics) -> None:
    silent = [record.origin for record in stats.batches if record.silent]
    count = len(stats.batches)
    if len(silent) == count:
        warn(f"The data is all zeros, from {silent[0]} on, so no range can be found. Give real samples.")
    elif silent:
        warn(f"{len(silent)} of {count} batches are all zeros, the first being {silent[0]}. Check the data.")


def _warn_of_outlier(stats: Statistics, name: str, held_out: Sequence[Batch]) -> None:
    origins = {(record.position, record.digest): record.origin for record in stats.batches}
    feeds = [(batch.joined().feed, batch.record.origin) for batch in held_out if not batch.signature]
    peaks = [(float(np.abs(feed[name]).max(initial=0)), origin) for feed, origin in feeds if name in feed]
    for update in updates_of(stats[name]):
        if origin := origins.get((update.position, update.digest)):
            peaks.append((max(-update.low, update.high), origin))
    ascending = sorted((peak, origin) for peak, origin in peaks if peak > 0)
    if len(ascending) < 2:
        return
    largest, origin = ascending[-1]
    usual, _ = ascending[min(len(ascending) // 2, len(ascending) - 2)]  # the median, but never the largest itself
    if largest > _OUTLIER * usual:
        warn(
            f"{origin} is an outlier: input {name!r} reaches {largest:.3g} there, against {usual:.3g} "
            "in a typical batch. It can widen every range; remove it unless such input is real."
        )
