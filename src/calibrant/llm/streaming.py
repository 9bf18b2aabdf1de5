"""Writes a safetensors file one tensor at a time. The library's own writer needs them all in memory.

The file is the length of a JSON header, the header, and then each tensor's bytes without gaps.
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calibrant.support.progress import track

_WORD = 8  # the bytes of the header's length, and what the header is padded to
_TYPE_PREFIXES = {"bfloat": "BF", "float": "F", "int": "I", "uint": "U"}
_OTHER_TYPES = {"bool": "BOOL", "float8_e4m3fn": "F8_E4M3"}


@dataclass(frozen=True)
class Pending:
    """A tensor whose values are made only when they are written."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    values: Callable[[], np.ndarray]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def file_size(tensors: Sequence[Pending]) -> int:
    """The bytes that `write_file` will write."""
    return len(_header(_aligned_order(tensors))) + sum(tensor.size for tensor in tensors)


def write_file(path: Path, tensors: Sequence[Pending]) -> None:
    ordered = _aligned_order(tensors)
    with path.open("wb") as file:
        file.write(_header(ordered))
        for tensor in track(ordered, "Writing", len(ordered)):
            values = tensor.values()
            if values.shape != tensor.shape or values.dtype != tensor.dtype:
                raise ValueError(f"{tensor.name} is {values.dtype} {values.shape}, unlike its place in the header.")
            file.write(values.reshape(-1).view(np.uint8).data)


def _aligned_order(tensors: Sequence[Pending]) -> list[Pending]:
    """The widest types first, so that each tensor starts at a multiple of its own width."""
    return sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize)


def _header(tensors: Sequence[Pending]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for tensor in tensors:
        end = start + tensor.size
        entries[tensor.name] = {"dtype": _type_name(tensor.dtype), "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _WORD)
    return len(text).to_bytes(_WORD, "little") + text


def _type_name(dtype: np.dtype) -> str:
    if dtype.name in _OTHER_TYPES:
        return _OTHER_TYPES[dtype.name]
    bits = str(8 * dtype.itemsize)
    return _TYPE_PREFIXES[dtype.name.removesuffix(bits)] + bits
