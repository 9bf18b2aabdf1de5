"""HDF5 files: datasets named after the inputs, or ONE's layout /value/<sample>/<input>. Links are not followed."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np

from calibrant.data.damage import check_array_count, lazy_in_file
from calibrant.data.item import Item, Lazy
from calibrant.data.spec import InputSpec


def read_hdf5(file: Path, specs: Sequence[InputSpec], is_whole_set: bool) -> Iterator[Item]:
    root = h5py.File(file, "r")  # closed when its last dataset is dropped
    check_array_count(file, root)
    names = [name for name in root if _is_stored_in(root, name)]
    if "value" in names and isinstance(root["value"], h5py.Group):
        yield from _samples_of_one(file, root["value"], specs)
        return
    names += [spec.name for spec in specs if "/" in spec.name and spec.name in root]
    arrays = {name: _lazy(file, _dataset(root, name)) for name in names if isinstance(root[name], h5py.Dataset)}
    yield Item(str(file), arrays, file=file, is_whole_set=is_whole_set)


def _samples_of_one(file: Path, samples: h5py.Group, specs: Sequence[InputSpec]) -> Iterator[Item]:
    is_raw = "rawData" in samples.attrs
    for index in range(len(samples)):
        sample = _child(samples, str(index))
        inputs = []
        for position, spec in enumerate(specs[: len(sample)]):
            dataset = _dataset(sample, str(position))
            inputs.append(_from_bytes(dataset, spec) if is_raw else _lazy(file, dataset))
        yield Item(f"{file}, sample {index}", inputs, file=file)


def _is_stored_in(group: h5py.Group, name: str) -> bool:
    return isinstance(group.get(name, getlink=True), h5py.HardLink)


def _child(group: h5py.Group, name: str) -> h5py.HLObject:
    if not _is_stored_in(group, name):
        raise ValueError(f"{group.name}/{name} is missing or a link")
    return group[name]


def _dataset(group: h5py.Group, name: str) -> h5py.Dataset:
    dataset = _child(group, name)
    if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
        raise ValueError(f"{dataset.name} is not an array")
    if dataset.external or dataset.is_virtual:
        raise ValueError(f"{dataset.name} is stored in another file")
    return dataset


def _lazy(file: Path, dataset: h5py.Dataset) -> Lazy:
    return lazy_in_file(file, dataset.shape, Lazy.of(dataset).read)


def _from_bytes(dataset: h5py.Dataset, spec: InputSpec) -> Lazy:
    shape = [spec.fixed(axis) or 1 for axis in range(len(spec.shape or ()))]
    if dataset.nbytes != math.prod(shape) * spec.dtype.itemsize:
        raise ValueError(f"{dataset.name} has {dataset.nbytes} bytes, which do not fill {spec.name!r} {shape}")
    return Lazy.of(np.frombuffer(dataset[()].tobytes(), spec.dtype).reshape(shape))
