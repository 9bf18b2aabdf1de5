"""NumPy's .npy and .npz files. Only the rows asked for are read, and nothing is unpickled."""

import math
import zipfile
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from numpy.lib import format as npy_format

from calibrant.data.damage import check_array_count, lazy_in_file, reporting_damage
from calibrant.data.item import MAX_BATCH_BYTES, Lazy
from calibrant.errors import CalibrantError

# In Fortran order a row is spread over the whole file, so this many bytes of rows are gathered in one pass.
# More take more memory, and fewer take more passes.
_GATHERED_BYTES = 64 << 20


def open_npy(file: Path) -> Lazy:
    with reporting_damage(file):
        array = _mapped(file)
    if not array.flags.c_contiguous:
        return lazy_in_file(file, array.shape, _fortran_rows(file, array.shape, array.nbytes))
    # Mapped anew for each read, so that the pages already read do not stay in memory.
    return lazy_in_file(file, array.shape, lambda start, stop: np.atleast_1d(_mapped(file))[start:stop].copy())


def open_npz(file: Path) -> dict[str, Lazy]:
    # The archive's members stay readable, and close the file when they are dropped.
    with reporting_damage(file), zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        check_array_count(file, members)
        return {member.filename.removesuffix(".npy"): _open_member(file, archive, member) for member in members}


def _mapped(file: Path) -> np.ndarray:
    """What np.load(mmap_mode="r") does for a .npy file, without its trying other formats."""
    return np.asarray(npy_format.open_memmap(file, mode="r"))


def _fortran_rows(file: Path, shape: tuple[int, ...], size: int) -> Callable[[int, int], np.ndarray]:
    rows_per_block = max(_GATHERED_BYTES * shape[0] // size, 1)
    slab = max(_GATHERED_BYTES * shape[-1] // size, 1)  # a range of the last axis is one stretch of the file

    @lru_cache(maxsize=1)
    def block(index: int) -> np.ndarray:
        rows = slice(index * rows_per_block, (index + 1) * rows_per_block)
        slabs = [_mapped(file)[rows, ..., at : at + slab].copy(order="F") for at in range(0, shape[-1], slab)]
        return np.concatenate(slabs, axis=-1)

    def read(start: int, stop: int) -> np.ndarray:
        parts = []
        for index in range(start // rows_per_block, (stop - 1) // rows_per_block + 1):
            offset = index * rows_per_block
            parts.append(block(index)[max(start - offset, 0) : stop - offset])
        return np.concatenate(parts)

    return read


def _open_member(file: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Lazy:
    """A member may be compressed, so it cannot be mapped, and np.load would read it whole. It is streamed instead."""
    name = member.filename.removesuffix(".npy")
    stream = archive.open(member)
    if npy_format.read_magic(stream) == (1, 0):
        shape, is_fortran, dtype = npy_format.read_array_header_1_0(stream)
    else:
        shape, is_fortran, dtype = npy_format.read_array_header_2_0(stream)
    offset = stream.tell()
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    is_complete = min(shape, default=0) >= 0 and offset + math.prod(shape) * dtype.itemsize <= member.file_size
    if not is_complete and not dtype.hasobject:
        raise ValueError(f"{name!r} is shorter than its shape {shape} needs")

    def stored_values(start: int, stop: int) -> np.ndarray:
        if dtype.hasobject:
            raise CalibrantError(f"{file}: {name!r} holds pickled objects, which are never loaded. Save plain arrays.")
        size = (stop - start) * row_bytes
        if size > MAX_BATCH_BYTES:
            raise ValueError(f"{name!r} needs a read of more than {MAX_BATCH_BYTES >> 30} GiB")
        stream.seek(offset + start * row_bytes)
        return np.frombuffer(stream.read(size), dtype)

    @cache
    def whole_in_fortran_order() -> np.ndarray:
        return stored_values(0, shape[0]).reshape(shape, order="F")

    def read(start: int, stop: int) -> np.ndarray:
        if is_fortran and shape:
            return whole_in_fortran_order()[start:stop]
        return stored_values(start, stop).reshape(stop - start, *shape[1:])

    return lazy_in_file(file, shape, read)
