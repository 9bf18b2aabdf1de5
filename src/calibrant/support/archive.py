"""The container of statistics and plan files: safetensors, with a JSON header, a version and a checksum."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from calibrant.errors import CalibrantError
from calibrant.support.files import (
    MAX_TEXT_BYTES,
    PathLike,
    atomic_write,
    check_version,
    existing_file,
    parse_json,
    suffix_of,
)

Arrays = dict[str, np.ndarray]

_METADATA_KEY = "calibrant"
_MODEL_SUFFIXES = (".onnx", ".data", ".onnx_data", ".tflite", ".circle", ".gguf", ".pt", ".pth")
_LARGE_CONTENT = "calibrant.content"  # the array that holds a content which is too large for the header
_MOST_HEADER_BYTES = 100_000_000  # that safetensors reads
# How our header begins once safetensors has quoted it as a string in its own, which it puts first in the file.
_BEFORE_KIND = rb'"calibrant":"{\"kind\": \"'


def write_archive(path: PathLike, kind: str, version: int, content: Mapping[str, Any], arrays: Arrays) -> None:
    """Write a file atomically.

    Args:
        path: Where to write it.
        kind: What it holds, such as "plan". A reader of another kind refuses it.
        version: The version of that kind's layout.
        content: Anything that JSON can hold.
        arrays: Arrays by name, of types that safetensors has.
    """
    check_archive_path(path)
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = {"kind": kind, "version": version, "checksum": _checksum(content, arrays), "content": content}
    if len(json.dumps(json.dumps(header))) > MAX_TEXT_BYTES:  # as for a million batches
        arrays[_LARGE_CONTENT] = np.frombuffer(json.dumps(header.pop("content")).encode(), np.uint8)
    with atomic_write(path) as temporary:
        # safetensors ignores the umask, so an empty file shows which permissions the user expects.
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            safetensors.numpy.save_file(arrays, temporary, {_METADATA_KEY: json.dumps(header)})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        if _header_size(temporary) > _MOST_HEADER_BYTES:
            raise CalibrantError(f"{path} would hold too many arrays to be read again. Save fewer tensors in one file.")
        temporary.chmod(mode)


def check_archive_path(path: PathLike | None) -> None:
    """Statistics and plans never replace a model."""
    if suffix_of(path) in _MODEL_SUFFIXES and Path(path or "").is_file():
        raise CalibrantError(f"{path} is a model's file, and would be overwritten. Choose another path.")


def archive_kind(path: PathLike) -> str | None:
    """What Calibrant stored in this file, judged by its first bytes; None if it is no file of Calibrant's."""
    with existing_file(path).open("rb") as file:
        start = file.read(256)
    _, found, rest = start.partition(_BEFORE_KIND)
    if not found:
        return None
    kind, _, _ = rest.partition(b"\\")
    return kind.decode(errors="replace")


def archive_version(path: PathLike) -> int:
    """The format version of a file that `read_archive` accepts."""
    with safetensors.safe_open(path, "numpy") as file:
        return _header(file, path)["version"]


@contextmanager
def read_archive(path: PathLike, kind: str, newest: int) -> Iterator[tuple[dict[str, Any], Arrays]]:
    """Yield a file's content and arrays. A field that the block finds missing or malformed is reported as damage.

    Args:
        path: The file.
        kind: What it must hold.
        newest: The newest version of that kind that the caller can read.
    """
    found = archive_kind(path)
    if found != kind:
        actual = f" It is a {found} file." if found else ""
        raise CalibrantError(f"{path} is not a Calibrant {kind} file.{actual} Check the path.")
    try:
        if _header_size(path) > _MOST_HEADER_BYTES:
            raise ValueError(f"its header is larger than {_MOST_HEADER_BYTES // 10**6} MB")
        with safetensors.safe_open(path, "numpy") as file:
            header = _header(file, path)
            check_version(header["version"], newest, path)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if "content" not in header:
            header["content"] = parse_json(arrays.pop(_LARGE_CONTENT).tobytes().decode(), path)
        if header["checksum"] != _checksum(header["content"], arrays):
            raise ValueError("its checksum does not match")
        yield header["content"], arrays
    except CalibrantError:
        raise
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise CalibrantError(f"{path} is damaged or truncated ({error}). Copy or create it again.") from error


def _header_size(path: PathLike) -> int:
    with Path(path).open("rb") as file:
        return int.from_bytes(file.read(8), "little")


def _header(file: Any, path: PathLike) -> dict[str, Any]:
    return parse_json(file.metadata()[_METADATA_KEY], path)


def _checksum(content: Mapping[str, Any], arrays: Arrays) -> str:
    digest = xxhash.xxh3_64(json.dumps(content).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
