"""Merges files of statistics, holding only one of them at a time."""

from collections.abc import Sequence

from calibrant.errors import CalibrantError
from calibrant.files import PathLike
from calibrant.progress import track
from calibrant.stats import Statistics


def merge_files(paths: Sequence[PathLike]) -> Statistics:
    if not paths:
        raise CalibrantError("There is nothing to merge. Name the .calib files.")
    merged = Statistics.load(paths[0])
    for path in track(paths[1:], "Merging", len(paths) - 1):
        merged._absorb(Statistics.load(path), f"the statistics in {path}")
    return merged
