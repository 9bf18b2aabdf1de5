"""The reader of array files: .npy, .npz, safetensors and HDF5."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import ml_dtypes  # noqa: F401  (lets NumPy, and so safetensors, read bfloat16)
import numpy as np
import safetensors

from calibrant.data.damage import check_array_count, lazy_in_file, reporting_damage
from calibrant.data.item import Item, Lazy
from calibrant.data.matching import required_names
from calibrant.data.numpy_files import open_npy, open_npz
from calibrant.data.options import Data
from calibrant.data.spec import InputSpec

SUFFIXES = (".npy", ".npz", ".safetensors", ".h5", ".hdf5")


def read_files(files: Sequence[Path], data: Data, specs: Sequence[InputSpec]) -> Iterator[Item]:
    if _are_named_after_inputs(files, specs):
        yield Item(str(data), {file.stem: open_npy(file) for file in files}, is_whole_set=True)
        return
    is_whole_set = data.is_path and len(files) == 1
    for file in files:
        with reporting_damage(file):
            yield from _read_file(file, specs, is_whole_set)


def _are_named_after_inputs(files: Sequence[Path], specs: Sequence[InputSpec]) -> bool:
    """As with input_ids.npy beside attention_mask.npy."""
    stems = {file.stem for file in files if file.suffix.lower() == ".npy"}
    return 1 < len(files) == len(stems) and set(required_names(specs)) <= stems <= {spec.name for spec in specs}


def _read_file(file: Path, specs: Sequence[InputSpec], is_whole_set: bool) -> Iterator[Item]:
    arrays: list[Lazy] | dict[str, Lazy]
    match file.suffix.lower():
        case ".npy":
            arrays = [open_npy(file)]
        case ".npz":
            arrays = open_npz(file)
        case ".safetensors":
            arrays = _open_safetensors(file)
        case _:
            from calibrant.data.hdf5 import read_hdf5  # h5py is slow to import

            yield from read_hdf5(file, specs, is_whole_set)
            return
    yield Item(str(file), arrays, file=file, is_whole_set=is_whole_set)


def _open_safetensors(file: Path) -> dict[str, Lazy]:
    with safetensors.safe_open(file, "numpy") as tensors:
        names = tensors.keys()
        check_array_count(file, names)
        return {name: _lazy_tensor(file, name, tensors.get_slice(name).get_shape()) for name in names}


def _lazy_tensor(file: Path, name: str, shape: Sequence[int]) -> Lazy:
    def read(start: int, stop: int) -> np.ndarray:
        # Mapped anew each time, so that the pages already read do not stay in memory.
        with safetensors.safe_open(file, "numpy") as tensors:
            if shape and all(shape):
                return tensors.get_slice(name)[start:stop]
            return tensors.get_tensor(name)  # scalars and empty tensors cannot be sliced

    return lazy_in_file(file, shape, read)
