"""ONE's tensor dump: for each tensor, the fields that it has."""

from __future__ import annotations

import numpy as np

from calibrant.errors import warn
from calibrant.support.files import PathLike, atomic_write

Fields = dict[str, np.ndarray]
Dump = dict[str, Fields]


def save_dump(dump: Dump, path: PathLike) -> None:
    import h5py

    # HDF5 cannot close a file on a full disk, so the file is built in memory.
    with h5py.File.in_memory() as file:
        for name, fields in dump.items():
            plain = name.replace("/", "_")
            group = plain
            while group in file:
                group += "_"
            if group != plain and fields:
                warn(f"Another tensor has the name {plain!r} in the dump, so {name!r} is stored as {group!r}.")
            file.create_group(group).update(fields)
        file.flush()
        image = file.id.get_file_image()
    with atomic_write(path) as temporary:
        temporary.write_bytes(image)


def named_apart(tensors: list[tuple[str, Fields]]) -> Dump:
    """A tensor that its consumers need in several forms gets a numbered copy for each further one."""
    dump: Dump = {}
    for name, fields in tensors:
        copy = name
        number = 0
        while copy in dump and not _are_equal(dump[copy], fields):
            number += 1
            copy = f"{name}_{number}"
        dump[copy] = fields
    return dump


def _are_equal(first: Fields, second: Fields) -> bool:
    return first.keys() == second.keys() and all(np.array_equal(first[key], second[key]) for key in first)
