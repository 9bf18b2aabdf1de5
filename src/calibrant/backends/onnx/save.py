"""Writes models: for good, or for a moment so that a runtime can map their weights instead of copying them."""

from __future__ import annotations

import errno
import glob
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx_ir as ir
import xxhash

from calibrant.backends.onnx.edit import is_large, stored
from calibrant.backends.onnx.maps import to_proto
from calibrant.errors import CalibrantError
from calibrant.support.files import PathLike, atomic_write

LARGEST_SINGLE_FILE = (2 << 30) - (64 << 20)
_ALIGNMENT = 64
_WEIGHTS = "weights.bin"
_NO_SPACE = (errno.EFBIG, errno.ENOSPC, errno.EDQUOT)


def save(model: ir.Model, path: PathLike, weights_suffix: str | None = None) -> None:
    """Write a model, with its weights beside it if it is too large for one file.

    A failure at any point leaves the earlier model whole, since new weights go to a file of a new name. In a new
    folder there is no earlier model, and `weights_suffix` can name that file after the model's.
    """
    target = Path(path)
    stale_files = set(target.parent.glob(f"{glob.escape(target.name)}.{'[0-9a-f]' * 16}.data"))
    if sum(stored(value).nbytes for value in _weights(model)) > LARGEST_SINGLE_FILE:
        data_file = target.with_name(target.name + (weights_suffix or f".{_digest(model)}.data"))
        stale_files.discard(data_file)
        model = model.clone()
        with atomic_write(data_file) as temporary, temporary.open("wb") as file:
            for value in _weights(model):
                value.const_value = _append(file, data_file.name, stored(value))
    with atomic_write(target) as temporary:
        temporary.write_bytes(to_proto(model).SerializeToString())
    for stale in stale_files:
        stale.unlink(missing_ok=True)


def stored_size(model: ir.Model) -> int:
    """The size of the saved model in bytes, to within a few for each weight. No weight is read."""
    light = model.clone()
    weight_bytes = 0
    for value in _weights(light):
        weight_bytes += stored(value).nbytes
        value.const_value = ir.Tensor(np.zeros(0, np.int64))
    return weight_bytes + to_proto(light).ByteSize()


class WeightFolder:
    """A temporary folder of weights, and of light models that refer to them. A weight is written only once."""

    def __init__(self, folder: Path) -> None:
        self.weights = folder / _WEIGHTS
        self.weights.touch()
        self._written: weakref.WeakKeyDictionary[ir.TensorProtocol, ir.ExternalTensor] = weakref.WeakKeyDictionary()

    def skeleton(self, model: ir.Model) -> bytes:
        """The serialized model without its weights, which go to the stage's file."""
        light = model.clone()
        with self.weights.open("ab") as file:
            for value in _weights(light):
                tensor = stored(value)
                if tensor not in self._written:
                    self._written[tensor] = _append(file, _WEIGHTS, tensor)
                value.const_value = self._written[tensor]
        return ir.to_proto(light).SerializeToString()

    def write(self, skeleton: bytes) -> Path:
        """Put a skeleton beside the weights, in place of the last one."""
        path = self.weights.with_name("model.onnx")
        path.write_bytes(skeleton)
        return path


@contextmanager
def staging() -> Iterator[WeightFolder]:
    """A stage that is deleted when the context ends, however it ends. Open sessions outlive it."""
    with tempfile.TemporaryDirectory(prefix="calibrant-", ignore_cleanup_errors=True) as folder:
        try:
            yield WeightFolder(Path(folder))
        except OSError as error:
            if error.errno not in _NO_SPACE:
                raise
            raise CalibrantError(
                f"Cannot write to {Path(folder).parent}: {error.strerror}. Free some space, or set TMPDIR."
            ) from error


def _weights(model: ir.Model) -> list[ir.Value]:
    return [value for graph in model.graphs() for value in graph.initializers.values() if is_large(stored(value))]


def _digest(model: ir.Model) -> str:
    digest = xxhash.xxh3_64()
    for value in _weights(model):
        digest.update(stored(value).tobytes())
    return digest.hexdigest()


def _append(file: BinaryIO, location: str, tensor: ir.TensorProtocol) -> ir.ExternalTensor:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset = file.tell()
    file.write(tensor.tobytes())
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=tensor.name or "")
