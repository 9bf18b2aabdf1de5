"""ONE's kinds of input data. One sample is one batch."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.data import Data, InputSpec
from calibrant.data.item import MAX_BATCH_BYTES
from calibrant.data.sources import natural_order
from calibrant.errors import CalibrantError, choose, warn
from calibrant.files import read_bytes, read_text

_RANDOM_SAMPLES = 3


def samples(data: Any, data_format: str | None, specs: Sequence[InputSpec]) -> Data:
    kind = choose("data format", data_format or "h5", ("h5", "hdf5", "list", "filelist", "dir", "directory"))
    if data is None:
        warn(f"No data was given, so ranges come from {_RANDOM_SAMPLES} random samples, as in ONE. Give --data.")
        random = np.random.default_rng(0)
        data = [{spec.name: _random(random, spec) for spec in specs} for _ in range(_RANDOM_SAMPLES)]
    elif kind.endswith("list"):
        data = _raw([Path(line.strip()) for line in read_text(data).splitlines() if line.strip()], specs)
    elif kind.startswith("dir"):
        data = _raw(sorted((file for file in Path(data).glob("[!.]*") if file.is_file()), key=natural_order), specs)
    given = Data.of(data)
    return given if given.batch_size or any(spec.fixed(0) for spec in specs) else Data.of(given, 1)


def _shape(spec: InputSpec) -> list[int]:
    return [spec.fixed(axis) or 1 for axis in range(len(spec.shape or ()))]


def _random(random: np.random.Generator, spec: InputSpec) -> np.ndarray:
    return (
        random.uniform(-5, 5, _shape(spec)) if spec.dtype.kind == "f" else random.integers(0, 2, _shape(spec))
    ).astype(spec.dtype)


def _raw(files: Sequence[Path], specs: Sequence[InputSpec]) -> Iterator[dict[str, np.ndarray]]:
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
