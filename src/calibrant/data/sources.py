"""Tells what kind of source the data is, and yields its items."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import chain, groupby, tee
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.data import captioned, text
from calibrant.data.chats import chat_in
from calibrant.data.folders import Listing, Reason, list_folder, natural_order
from calibrant.data.item import Item, Lazy
from calibrant.data.kinds import KIND_BY_SUFFIX, READERS, Kind, kind_of
from calibrant.data.options import Data
from calibrant.data.records import SUFFIXES as RECORD_SUFFIXES
from calibrant.data.records import Record
from calibrant.data.spec import InputSpec
from calibrant.errors import CalibrantError, some_names, warn
from calibrant.support.files import existing_file

__all__ = ["Converted", "can_be_read_again", "forked", "has_an_end", "items", "listing_of", "natural_order"]


class Converted(ABC):
    """A source that gives the items of other data in another form."""

    data: Data

    @abstractmethod
    def __iter__(self) -> Iterator[Item]: ...


_PIXEL_OPTIONS = ("mean", "std", "image_size", "bgr")


def items(data: Data, specs: Sequence[InputSpec]) -> Iterator[Item]:
    source = data.source
    if data.is_path:
        return _from_paths([source], data, specs)
    if isinstance(source, np.ndarray | Mapping) or hasattr(source, "detach"):
        _warn_of_unused_options(data, Kind.ARRAYS)
    if isinstance(source, np.ndarray):
        return iter([Item(str(data), [Lazy.of(source)], is_whole_set=True)])
    if isinstance(source, Mapping):
        return iter([Item(str(data), source, is_whole_set=True)])
    if hasattr(source, "detach"):  # a PyTorch tensor
        return iter([Item(str(data), [source], is_whole_set=True)])
    if hasattr(source, "get_next"):  # ONNX Runtime's CalibrationDataReader
        return _from_iterable(_drain(source), data, specs)
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise CalibrantError(
            f"Data cannot be read from {type(source).__name__}. Give a path or an iterable of batches."
        )
    return _from_iterable(source, data, specs)


def can_be_read_again(data: Data) -> bool:
    """Whether one more pass is sure to end and to give the same. A loader may shuffle, and a generator runs out."""
    source = data.source
    if isinstance(source, Converted):
        return can_be_read_again(source.data)
    return data.is_path or isinstance(source, np.ndarray | Mapping | list | tuple) or hasattr(source, "detach")


def has_an_end(data: Data) -> bool:
    """Whether the source tells its length, as a data set or its loader does."""
    source = data.source
    if isinstance(source, Converted):
        return has_an_end(source.data)
    try:
        return isinstance(source, Sized) and len(source) >= 0
    except TypeError:  # a loader over a stream
        return False


def forked(data: Data) -> tuple[Data, Data]:
    """Two that can each be read from the start, even if the source is a generator or a reader with `get_next`."""
    source = data.source
    if hasattr(source, "get_next"):
        source = _drain(source)
    if not isinstance(source, Iterator):
        return data, data
    first, second = tee(source)
    return replace(data, source=first), replace(data, source=second)


def listing_of(data: Data, specs: Sequence[InputSpec]) -> Listing | None:
    """The files of a source that is a path or a list of paths."""
    source = data.source
    if data.is_path:
        return _listing([source], data, specs)
    if isinstance(source, list | tuple) and source and _names_a_file(source[0], data):
        return _listing(source, data, specs)
    return None


def _drain(reader: Any) -> Iterator[Any]:
    while (batch := reader.get_next()) is not None:
        yield batch


def _from_iterable(source: Iterable[Any], data: Data, specs: Sequence[InputSpec]) -> Iterator[Item]:
    """The first element tells whether these are paths, texts or batches."""
    rest = iter(source)
    try:
        first = next(rest)
    except StopIteration:
        return
    values = chain([first], rest)
    if _names_a_file(first, data):
        yield from _from_paths(values, data, specs)
    elif data.tokenizer is not None and _holds_text(first, specs):
        texts = (Record(f"text {index}", value) for index, value in enumerate(values))
        yield from text.read_texts(texts, data, specs)
    elif isinstance(first, str) and not any(spec.dtype == object for spec in specs):
        raise CalibrantError("Text needs a tokenizer. Pass calibrant.Data(texts, tokenizer=...).")
    else:
        if not isinstance(first, Item):  # an item has been read with the options already
            _warn_of_unused_options(data, Kind.ARRAYS)
        yield from (_batch_item(f"batch {index}", value) for index, value in enumerate(values))


def _names_a_file(value: Any, data: Data) -> bool:
    if isinstance(value, str):
        return data.tokenizer is None and Path(value).suffix.lower() in KIND_BY_SUFFIX
    return isinstance(value, os.PathLike)


def _holds_text(value: Any, specs: Sequence[InputSpec]) -> bool:
    """A text or a chat, or a record with one, as a Hugging Face data set yields before it is tokenized."""
    if isinstance(value, Mapping):
        if any(spec.name in value for spec in specs):
            return False
        if any(isinstance(field, str) for field in value.values()):
            return True
    return isinstance(value, str) or chat_in(Record("text 0", value), None) is not None


def _batch_item(origin: str, value: Any) -> Item:
    if isinstance(value, Item):
        return value
    if isinstance(value, Mapping | tuple | list) and not _is_array_as_lists(value):
        return Item(origin, value)
    return Item(origin, [value])


def _is_array_as_lists(value: Any) -> bool:
    """[[1, 2], [3, 4]] is one array, whereas a loader's [tensor, tensor] is two."""
    if not isinstance(value, list) or not value:
        return False
    if not isinstance(value[0], list):
        return isinstance(value[0], int | float | str)
    innermost = value[0]
    while isinstance(innermost, list) and innermost:
        innermost = innermost[0]
    return isinstance(innermost, int | float | str | list | np.generic)


def _from_paths(paths: Iterable[Any], data: Data, specs: Sequence[InputSpec]) -> Iterator[Item]:
    listing = _listing(paths, data, specs)
    _warn_about(listing, data)
    if captioned.is_for(specs) and captioned.names_images(listing.files):
        yield from captioned.read_files(listing.files, data, specs)
        return
    for kind, files in groupby(listing.files, lambda file: kind_of(file, data)):
        _warn_of_unused_options(data, kind)
        yield from READERS[kind](list(files), data, specs)


def _listing(paths: Iterable[Any], data: Data, specs: Sequence[InputSpec]) -> Listing:
    files: list[Path] = []
    passed_over: dict[Path, Reason] = {}
    for path in map(Path, paths):
        if path.is_dir():
            inside = list_folder(path, data, specs)
            files += inside.files
            passed_over |= inside.passed_over
        else:
            files.append(existing_file(path))
    return Listing(tuple(files), passed_over)


def _warn_about(listing: Listing, data: Data) -> None:
    for reason in Reason:
        names = [str(file) for file, why in listing.passed_over.items() if why is reason]
        if names and reason.looks_like_data:
            warn(
                f"Passed over in {data}, as {reason.value}: {some_names(names, 3)}. "
                "If that is data for this model, give it by itself, in a format that Calibrant reads."
            )
    plain = [str(file) for file in listing.files if file.suffix.lower() in text.PLAIN_SUFFIXES]
    if data.is_path and plain and any(file.suffix.lower() in RECORD_SUFFIXES for file in listing.files):
        warn(f"Beside the tables in {data}, each line of {some_names(plain, 3)} is read as a text. Move notes away.")


def _warn_of_unused_options(data: Data, kind: Kind) -> None:
    """Warn of options for another kind of data. The user may believe that they scale or resample this one."""
    if kind is not Kind.AUDIO and data.sample_rate is not None:
        warn(f"sample_rate has no effect on {data}, which is not audio files. Leave it out, or give audio files.")
    if kind is not Kind.AUDIO and (unused := _given(data, ("frame_length", "hop_length"))):
        warn(f"The options for audio files ({unused}) have no effect on {data}. Leave them out, or give audio files.")
    if kind is not Kind.TEXT and data.text_prefix:
        warn(f"text_prefix has no effect on {data}, which is not text. Leave it out, or give text.")
    if kind is Kind.AUDIO and (unused := _given(data, _PIXEL_OPTIONS)):
        warn(f"The options for image files ({unused}) have no effect on {data}, which is audio. Leave them out.")
    if kind in (Kind.ARRAYS, Kind.TEXT) and (unused := _given(data, ("preprocessor", *_PIXEL_OPTIONS))):
        warn(
            f"The options for image files ({unused}) have no effect on {data}: arrays go to the model as "
            "they are. Give image files, or arrays that are already scaled and normalized."
        )


def _given(data: Data, options: tuple[str, ...]) -> str:
    return ", ".join(name for name in options if getattr(data, name) is not None and getattr(data, name) is not False)
