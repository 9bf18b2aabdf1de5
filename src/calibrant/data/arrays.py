"""Files of arrays: .npy, .npz, HDF5 and safetensors. Only the rows asked for are read, and nothing is unpickled."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import ml_dtypes  # noqa: F401  (lets NumPy, and so safetensors, read bfloat16)
import numpy as np
import safetensors

from calibrant.data.item import MAX_BATCH_BYTES, Item, Lazy
from calibrant.data.options import Data
from calibrant.data.spec import InputSpec
from calibrant.errors import CalibrantError

MAX_ARRAYS = 100_000
_DAMAGE = (OSError, EOFError, ValueError, TypeError, LookupError, RuntimeError, SyntaxError, ArithmeticError)


def read_files(files: Sequence[Path], data: Data, specs: Sequence[InputSpec]) -> Iterator[Item]:
    for file in files:
        with _reading(file):
            yield from OPENERS[file.suffix.lower()](file, specs)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except CalibrantError:
        raise
    except (*_DAMAGE, TokenError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError) as error:
        raise CalibrantError(
            f"{file} is damaged, truncated or not a {file.suffix} file ({error}). Write it again."
        ) from error


def _guarded(file: Path, shape: Sequence[int], read: Callable[[int, int], np.ndarray]) -> Lazy:
    def guarded(start: int, stop: int) -> np.ndarray:
        with _reading(file):
            return read(start, stop)

    return Lazy(tuple(shape), guarded)


def _npy_stream(file: Path, name: str, stream: IO[bytes], size: int) -> Lazy:
    version = np.lib.format.read_magic(stream)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read_header(stream)
    offset, row = stream.tell(), math.prod(shape[1:]) * dtype.itemsize
    if not dtype.hasobject and (min(shape, default=0) < 0 or offset + math.prod(shape) * dtype.itemsize > size):
        raise ValueError(f"{name!r} is shorter than its shape {shape} needs")

    def read(start: int, stop: int) -> np.ndarray:
        if dtype.hasobject:
            raise CalibrantError(f"{file}: {name!r} holds pickled objects, which are never loaded. Save plain arrays.")
        first, count = (0, shape[0]) if fortran and shape else (start, stop - start)
        if count * row > MAX_BATCH_BYTES:
            raise ValueError(f"{name!r} needs a read of more than {MAX_BATCH_BYTES >> 30} GiB")
        stream.seek(offset + first * row)
        values = np.frombuffer(stream.read(count * row), dtype)
        return values.reshape(shape, order="F")[start:stop] if fortran and shape else values.reshape(count, *shape[1:])

    return _guarded(file, shape, read)


class _Reopened:
    """A file that is open only while it is read, since a batch may be read after later items were listed."""

    def __init__(self, path: Path) -> None:
        self._path, self._at = path, 0

    def seek(self, at: int) -> None:
        self._at = at

    def tell(self) -> int:
        return self._at

    def read(self, size: int) -> bytes:
        with self._path.open("rb") as file:
            file.seek(self._at)
            content = file.read(min(size, self._path.stat().st_size))
        self._at += len(content)
        return content


def _npy(file: Path, specs: Sequence[InputSpec]) -> Iterator[Item]:
    stream: Any = _Reopened(file)
    yield Item(str(file), [_npy_stream(file, file.stem, stream, file.stat().st_size)])


def _npz(file: Path, specs: Sequence[InputSpec]) -> Iterator[Item]:
    with zipfile.ZipFile(file) as archive:  # its members stay readable, and close the file when they are dropped
        members = _limited(file, [member for member in archive.infolist() if member.filename.endswith(".npy")])
        arrays = {m.filename[:-4]: _npy_stream(file, m.filename[:-4], archive.open(m), m.file_size) for m in members}
    yield Item(str(file), arrays)


def _safetensors(file: Path, specs: Sequence[InputSpec]) -> Iterator[Item]:
    def lazy(name: str, shape: list[int]) -> Lazy:
        def read(start: int, stop: int) -> np.ndarray:
            # Mapped anew each time, so that the pages already read do not stay in memory.
            with safetensors.safe_open(file, "numpy") as tensors:
                return tensors.get_slice(name)[start:stop] if shape and all(shape) else tensors.get_tensor(name)

        return _guarded(file, shape, read)

    with safetensors.safe_open(file, "numpy") as tensors:
        arrays = {name: lazy(name, tensors.get_slice(name).get_shape()) for name in _limited(file, tensors.keys())}
    yield Item(str(file), arrays)


def _hdf5(file: Path, specs: Sequence[InputSpec]) -> Iterator[Item]:
    """Datasets named after the inputs, or ONE's layout /value/<sample>/<input>."""
    import h5py

    def child(group: Any, name: str) -> Any:
        if not isinstance(group.get(name, getlink=True), h5py.HardLink):
            raise ValueError(f"{group.name}/{name} is missing or a link")
        found = group[name]
        if isinstance(found, h5py.Dataset) and (found.external or found.is_virtual):
            raise ValueError(f"{found.name} is stored in another file")
        return found

    def lazy(dataset: Any, raw_for: InputSpec | None = None) -> Lazy:
        if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
            raise ValueError(f"{dataset.name} is not an array")
        if raw_for is None:
            return _guarded(file, dataset.shape, Lazy.of(dataset).read)
        shape = [raw_for.fixed(axis) or 1 for axis in range(len(raw_for.shape or ()))]
        if dataset.nbytes != math.prod(shape) * raw_for.dtype.itemsize:
            raise ValueError(f"{dataset.name} has {dataset.nbytes} bytes, which do not fill {raw_for.name!r} {shape}")
        return Lazy.of(np.frombuffer(dataset[()].tobytes(), raw_for.dtype).reshape(shape))

    root = h5py.File(file, "r")  # closed when its last dataset is dropped
    names = [name for name in _limited(file, list(root)) if isinstance(root.get(name, getlink=True), h5py.HardLink)]
    if "value" in names and isinstance(samples := root["value"], h5py.Group):
        for index in range(len(samples)):
            sample, raw = child(samples, str(index)), "rawData" in samples.attrs
            inputs = [lazy(child(sample, str(i)), spec if raw else None) for i, spec in enumerate(specs[: len(sample)])]
            yield Item(f"{file}, sample {index}", inputs)
    else:
        names += [spec.name for spec in specs if "/" in spec.name and spec.name in root]
        yield Item(str(file), {name: lazy(child(root, name)) for name in names if isinstance(root[name], h5py.Dataset)})


def _limited(file: Path, entries: list[Any]) -> list[Any]:
    if len(entries) > MAX_ARRAYS:
        raise CalibrantError(f"{file} holds more than the limit of {MAX_ARRAYS} arrays. Store one array per input.")
    return entries


OPENERS: dict[str, Callable[[Path, Sequence[InputSpec]], Iterator[Item]]] = {
    ".npy": _npy,
    ".npz": _npz,
    ".safetensors": _safetensors,
    ".h5": _hdf5,
    ".hdf5": _hdf5,
}
