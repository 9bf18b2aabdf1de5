"""Merges files of statistics, holding only one of them at a time."""

from collections.abc import Sequence

from calibrant.core.stats import Collector, Statistics
from calibrant.errors import CalibrantError
from calibrant.support.files import PathLike
from calibrant.support.progress import track


def merge_files(paths: Sequence[PathLike]) -> Statistics:
    if not paths:
        raise CalibrantError("There is nothing to merge. Name the .calib files.")
    first = Statistics.load(paths[0])
    merged = Collector(first.fingerprint, first.rows)
    merged.absorb(first)
    del first  # the collector has its own copy
    for path in track(paths[1:], "Merging", len(paths) - 1):
        merged.absorb(Statistics.load(path), f"the statistics in {path}")
    return merged.statistics()
