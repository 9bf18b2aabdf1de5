"""Tells what kind of source the data is, and yields its items."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.data import arrays, images, text
from calibrant.data.item import Item, Lazy
from calibrant.data.options import Data
from calibrant.data.spec import InputSpec
from calibrant.errors import CalibrantError
from calibrant.files import existing_file

Reader = Callable[[Sequence[Path], Data, Sequence[InputSpec]], Iterator[Item]]

READERS: dict[str, Reader] = {
    **dict.fromkeys(arrays.OPENERS, arrays.read_files),
    **dict.fromkeys(images.SUFFIXES, images.read_files),
    **dict.fromkeys(text.PARSERS, text.read_files),
}


def items(data: Data, specs: Sequence[InputSpec]) -> Iterator[Item]:
    source = data.source
    if data.is_path:
        return _from_paths([Path(source)], data, specs)
    if isinstance(source, np.ndarray):
        return iter([Item("the data", [Lazy.of(source)])])
    if isinstance(source, Mapping) or hasattr(source, "detach"):
        return iter([_item("the data", source)])
    if hasattr(source, "get_next"):
        return _from_iterable(_drain(source), data, specs)
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise CalibrantError(
            f"Data cannot be read from {type(source).__name__}. Give a path or an iterable of batches."
        )
    return _from_iterable(source, data, specs)


def natural_order(path: Path) -> list[Any]:
    """A sort key that puts batch_2 before batch_10."""
    parts = re.split(r"(\d+)", path.as_posix().lower())
    return [[int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)]


def _drain(reader: Any) -> Iterator[Any]:
    while (batch := reader.get_next()) is not None:
        yield batch


def _from_iterable(source: Iterable[Any], data: Data, specs: Sequence[InputSpec]) -> Iterator[Item]:
    values = iter(source)
    for first in values:
        values = chain([first], values)
        if isinstance(first, str) and data.tokenizer is not None:
            yield from text.tokenized(values, data, specs)
        elif isinstance(first, os.PathLike) or (isinstance(first, str) and Path(first).suffix.lower() in READERS):
            yield from _from_paths([Path(value) for value in values], data, specs)
        elif isinstance(first, str) and not any(spec.dtype == object for spec in specs):
            raise CalibrantError("Text needs a tokenizer. Pass calibrant.Data(texts, tokenizer=...).")
        else:
            yield from (_item(f"batch {index}", value) for index, value in enumerate(values))
        return


def _item(origin: str, value: Any) -> Item:
    plain_numbers = isinstance(value, list) and value and isinstance(value[0], int | float | str | list)
    return Item(origin, value if isinstance(value, Mapping | tuple | list) and not plain_numbers else [value])


def _from_paths(paths: Sequence[Path], data: Data, specs: Sequence[InputSpec]) -> Iterator[Item]:
    files = [file for path in paths for file in (_listed(path, data) if path.is_dir() else [existing_file(path)])]
    for reader, run in groupby(files, lambda file: _reader(file, data)):
        yield from reader(list(run), data, specs)


def _reader(file: Path, data: Data) -> Reader:
    reader = READERS.get(file.suffix.lower(), text.read_files if data.tokenizer is not None else None)
    if reader is None:
        raise CalibrantError(f"{file} is not a kind of data that Calibrant reads. Use one of: {' '.join(READERS)}.")
    return reader


def _listed(folder: Path, data: Data) -> list[Path]:
    """The folder's data files, all of one kind, so that labels and notes beside them do no harm."""
    visible = (
        file
        for file in folder.rglob("*")
        if file.is_file() and not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)
    )
    kinds: dict[Reader | None, list[Path]] = {}
    for file in sorted(visible, key=natural_order):
        kinds.setdefault(READERS.get(file.suffix.lower()), []).append(file)
    kinds.pop(None, None)
    if not kinds:
        raise CalibrantError(f"The folder {folder} holds no batches. Put files in it, such as .npz, .npy or .jpg.")
    prose = kinds.pop(text.read_files, [])
    return prose if prose and (data.tokenizer is not None or not kinds) else max(kinds.values(), key=len)
