"""ONE's kinds of input data. One sample is one batch."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.data import Data, Feed, InputSpec
from calibrant.data.item import MAX_BATCH_BYTES
from calibrant.data.sources import natural_order
from calibrant.errors import CalibrantError, choose, warn
from calibrant.support.files import read_bytes, read_text

_LIST_FORMATS = ("list", "filelist")
_FOLDER_FORMATS = ("dir", "directory")
_FORMATS = ("h5", "hdf5", *_LIST_FORMATS, *_FOLDER_FORMATS)
_RANDOM_SAMPLES = 3


def samples(data: Any, data_format: str | None, specs: Sequence[InputSpec]) -> Data:
    files = raw_files(data, data_format)
    if data is None:
        warn(f"No data was given, so ranges come from {_RANDOM_SAMPLES} random samples, as in ONE. Give --data.")
        random = np.random.default_rng(0)
        data = [{spec.name: _random_array(random, spec) for spec in specs} for _ in range(_RANDOM_SAMPLES)]
    elif files is not None:
        data = _raw_feeds(files, specs)
    given = Data.of(data)
    if given.batch_size or any(spec.fixed(0) for spec in specs):
        return given
    return Data.of(given, batch_size=1)


def raw_files(data: Any, data_format: str | None) -> list[Path] | None:
    """The files of raw bytes that a list or a folder holds. None for any other data."""
    kind = choose("data format", data_format or "h5", _FORMATS)
    if data is None:
        return None
    if kind in _LIST_FORMATS:
        return [Path(line.strip()) for line in read_text(data).splitlines() if line.strip()]
    if kind in _FOLDER_FORMATS:
        return sorted((file for file in Path(data).glob("[!.]*") if file.is_file()), key=natural_order)
    return None


def _shape(spec: InputSpec) -> list[int]:
    """With 1 for each axis that the model leaves open."""
    return [spec.fixed(axis) or 1 for axis in range(len(spec.shape or ()))]


def _random_array(random: np.random.Generator, spec: InputSpec) -> np.ndarray:
    if spec.dtype.kind == "f":
        return random.uniform(-5, 5, _shape(spec)).astype(spec.dtype)
    return random.integers(0, 2, _shape(spec)).astype(spec.dtype)


def _raw_feeds(files: Sequence[Path], specs: Sequence[InputSpec]) -> Iterator[Feed]:
    """Each file holds the bytes of all inputs, in order."""
    sizes = [math.prod(_shape(spec)) * spec.dtype.itemsize for spec in specs]
    for file in files:
        content = read_bytes(file, MAX_BATCH_BYTES)
        if len(content) != sum(sizes):
            raise CalibrantError(
                f"{file} has {len(content)} bytes, but the model's inputs take {sum(sizes)}. Write it again."
            )
        parts = np.split(np.frombuffer(content, np.uint8), np.cumsum(sizes)[:-1])
        yield {spec.name: part.view(spec.dtype).reshape(_shape(spec)) for spec, part in zip(specs, parts, strict=True)}
