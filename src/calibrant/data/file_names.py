"""Matches the file names in a table of labels with the data's files."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from calibrant.errors import CalibrantError, some_names

Parts = tuple[str, ...]


def plain_name(name: object) -> PurePosixPath:
    """A name as it is compared: whatever its letter case, its kind of slash and the Unicode form of its accents."""
    return PurePosixPath(unicodedata.normalize("NFC", str(name)).strip().casefold().replace("\\", "/"))


def match_names(names: Sequence[str], files: Sequence[Path], origin: str) -> dict[Path, str]:
    """For each file that has one, the name that shares the longest ending with its path.

    So "cat/1.jpg", "1.jpg" and "1" all name photos/cat/1.jpg, unless they name another file as well.
    """
    names_by_ending: dict[Parts, list[str]] = defaultdict(list)
    for name in names:
        for ending in _endings(plain_name(name).parts):
            names_by_ending[ending].append(name)

    claims: dict[str, dict[Path, int]] = defaultdict(dict)  # for each name, how many parts each file shares with it
    rivals: dict[Path, list[str]] = {}
    for file in files:
        path = plain_name(file.absolute())
        endings = (*_endings(path.parts), *_endings(path.with_suffix("").parts))
        shared = next((ending for ending in endings if ending in names_by_ending), ())
        if shared:
            rivals[file] = names_by_ending[shared]
            for name in rivals[file]:
                claims[name][file] = len(shared)

    matched: dict[Path, str] = {}
    for name, depths in claims.items():
        deepest = max(depths.values())
        file, *others = [file for file, depth in depths.items() if depth == deepest]
        if others:
            raise CalibrantError(
                f"{name!r} in {origin} fits both {file} and {others[0]}. Add the folders to the names."
            )
        if file in matched:
            raise CalibrantError(f"{file} fits {some_names(rivals[file], 3)} in {origin}. Name each file once.")
        matched[file] = name
    return matched


def _endings(parts: Parts) -> Iterator[Parts]:
    """Longest first."""
    return (parts[start:] for start in range(len(parts)))
