"""The header of a GGUF file: its keys, and where its tensors are.

The `gguf` package's reader makes an array for each token, which takes many seconds for a large vocabulary, and it
refuses types that are newer than itself. Here a key stays the bytes that it was, until its value is asked for.
"""

from __future__ import annotations

import math
import mmap
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from calibrant.errors import CalibrantError
from calibrant.support.files import existing_file

ALIGNMENT_KEY = "general.alignment"

_MAGIC = b"GGUF"
_VERSION = 3
_READ_VERSIONS = (2, 3)
_ALIGNMENT = 32  # of a file without that key
_UINT32, _INT32, _FLOAT32, _BOOL, _STRING, _ARRAY = range(4, 10)
_FORMAT_OF_NUMBER = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}

Keys = Mapping[str, bytes]
"""Each key's type and value, as the file has them."""


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # as NumPy has it, which is the reverse of the file's order
    type: str  # ggml's name in lower case, or its number if the `gguf` package does not know it

    @property
    def size(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, ggml_type(self.type)))


@dataclass(frozen=True)
class StoredGgufTensor:
    info: TensorInfo
    path: Path
    offset: int

    def read(self) -> np.ndarray:
        """Its bytes, with a row for each of its rows. Mapped anew, so that they take memory only while they last."""
        rows = math.prod(self.info.shape[:-1])
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, (rows, self.info.size // rows)))


@dataclass(frozen=True)
class Header:
    keys: Keys
    tensors: Mapping[str, StoredGgufTensor]

    def value(self, key: str) -> Any:
        """None if the file lacks the key."""
        return decoded(self.keys[key]) if key in self.keys else None


def ggml_type(name: str) -> gguf.GGMLQuantizationType:
    if name.isdigit():
        raise CalibrantError(f"The GGUF file has tensors of type {name}, which is newer than `gguf`. Upgrade that.")
    return gguf.GGMLQuantizationType[name.upper()]


def read_header(path: Path) -> Header:
    """That of one file, or of all the parts of a split one if this is the first."""
    header = _read_part(existing_file(path))
    count = header.value("split.count") or 1
    ending = f"-00001-of-{count:05}.gguf"
    if count > 1 and not path.name.endswith(ending):
        raise CalibrantError(f"{path} is one part of a split file. Give the first, whose name ends in {ending}.")
    tensors = dict(header.tensors)
    for number in range(2, count + 1):
        part = path.with_name(f"{path.name.removesuffix(ending)}-{number:05}-of-{count:05}.gguf")
        tensors |= _read_part(existing_file(part)).tensors
    keys = {key: value for key, value in header.keys.items() if not key.startswith("split.") and key != ALIGNMENT_KEY}
    return Header(keys, tensors)


def header_bytes(keys: Keys, tensors: Iterable[TensorInfo]) -> bytes:
    """All that comes before the tensors' values. Those follow in this order, each with its `padding`."""
    entries = []
    offset = 0
    for tensor in tensors:
        place = struct.pack(f"<I{len(tensor.shape)}Q", len(tensor.shape), *reversed(tensor.shape))
        entries.append(_string(tensor.name) + place + struct.pack("<IQ", ggml_type(tensor.type), offset))
        offset += tensor.size + len(padding(tensor.size))
    start = _MAGIC + struct.pack("<IQQ", _VERSION, len(entries), len(keys))
    header = b"".join([start, *(_string(key) + value for key, value in keys.items()), *entries])
    return header + padding(len(header))


def padding(size: int) -> bytes:
    return bytes(-size % _ALIGNMENT)


def encoded(value: Any) -> bytes:
    """An int is stored as uint32, or as int32 in a list, and a float as float32."""
    if isinstance(value, list):
        kind = {str: _STRING, float: _FLOAT32, int: _INT32}[type(value[0]) if value else str]
        if kind == _STRING:
            return struct.pack("<IIQ", _ARRAY, kind, len(value)) + b"".join(map(_string, value))
        return struct.pack(f"<IIQ{len(value)}{_FORMAT_OF_NUMBER[kind]}", _ARRAY, kind, len(value), *value)
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _string(value)
    kind = {bool: _BOOL, int: _UINT32, float: _FLOAT32}[type(value)]
    return struct.pack(f"<I{_FORMAT_OF_NUMBER[kind]}", kind, value)


def decoded(stored: bytes) -> Any:
    cursor = _Cursor(stored)
    return cursor.value(cursor.number("I"))


def _string(text: str) -> bytes:
    content = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(content)) + content


class _Cursor:
    def __init__(self, content: bytes | mmap.mmap) -> None:
        self.content = content
        self.position = 0

    def take(self, count: int) -> bytes:
        if self.position + count > len(self.content):
            raise ValueError("it ends within its header")
        self.position += count
        return self.content[self.position - count : self.position]

    def number(self, number_format: str) -> Any:
        return struct.unpack(f"<{number_format}", self.take(struct.calcsize(number_format)))[0]

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="surrogateescape")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.number(_FORMAT_OF_NUMBER[kind])
        kind, count = self.number("I"), self.number("Q")
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        dtype = np.dtype(f"<{_FORMAT_OF_NUMBER[kind]}")
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def stored_value(self) -> bytes:
        start = self.position
        self.value(self.number("I"))
        return self.content[start : self.position]

    def tensor(self) -> tuple[TensorInfo, int]:
        """With its offset from the first tensor."""
        name = self.string()
        shape = tuple(reversed([self.number("Q") for _ in range(self.number("I"))]))
        if not shape or not all(shape):
            raise ValueError(f"its {name} is empty")
        number = self.number("I")
        known = (each.name.lower() for each in gguf.GGMLQuantizationType if each == number)
        return TensorInfo(name, shape, next(known, str(number))), self.number("Q")


def _read_part(path: Path) -> Header:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return _parsed(_Cursor(content), path)
    except (ValueError, KeyError) as error:
        cause = "a key has an unknown type" if isinstance(error, KeyError) else error
        raise CalibrantError(
            f"{path} is damaged or is not a GGUF file: {cause}. Write or download it again."
        ) from error


def _parsed(cursor: _Cursor, path: Path) -> Header:
    if cursor.take(len(_MAGIC)) != _MAGIC or cursor.number("I") not in _READ_VERSIONS:
        raise ValueError("it does not begin as a little-endian one of version 2 or 3 does")
    tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
    keys = {cursor.string(): cursor.stored_value() for _ in range(key_count)}
    entries = [cursor.tensor() for _ in range(tensor_count)]
    alignment = decoded(keys[ALIGNMENT_KEY]) if ALIGNMENT_KEY in keys else _ALIGNMENT
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"its alignment is {alignment!r}")
    start = cursor.position + -cursor.position % alignment
    for info, offset in entries:
        if not info.type.isdigit() and start + offset + info.size > len(cursor.content):
            raise ValueError(f"it ends within {info.name}")
    return Header(keys, {info.name: StoredGgufTensor(info, path, start + offset) for info, offset in entries})
