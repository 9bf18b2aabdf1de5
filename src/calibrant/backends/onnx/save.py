"""Writes models: for good, or for a moment so that a runtime can map their weights instead of copying them."""

from __future__ import annotations

import glob
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
import xxhash

from calibrant.backends.onnx.edit import LARGE, stored
from calibrant.errors import CalibrantError
from calibrant.files import PathLike, atomic_write

LARGEST_SINGLE_FILE = (2 << 30) - (64 << 20)
_ALIGNMENT = 64
_WEIGHTS = "weights.bin"


def save(model: ir.Model, path: PathLike) -> None:
    """A failure at any point leaves the earlier model whole, since new weights go to a file of a new name."""
    target = Path(path)
    earlier = set(target.parent.glob(f"{glob.escape(target.name)}.{'[0-9a-f]' * 16}.data"))
    weights = _weights(model)
    if sum(stored(value).nbytes for value in weights) > LARGEST_SINGLE_FILE:
        digest = xxhash.xxh3_64()
        for value in weights:
            digest.update(stored(value).tobytes())
        data = target.with_name(f"{target.name}.{digest.hexdigest()}.data")
        earlier.discard(data)
        model = model.clone()
        with atomic_write(data) as temporary, temporary.open("wb") as file:
            for value in _weights(model):
                value.const_value = _append(file, data.name, stored(value))
    with atomic_write(target) as temporary:
        temporary.write_bytes(ir.to_proto(model).SerializeToString())
    for stale in earlier:
        stale.unlink(missing_ok=True)


def stored_size(model: ir.Model) -> int:
    """The size of the saved model in bytes, to within a few for each weight."""
    light, size = model.clone(), 0
    for value in _weights(light):
        tensor = stored(value)
        size, value.const_value = size + tensor.nbytes, ir.Tensor(ir.tensor([0]).numpy()[:0])
    return size + ir.to_proto(light).ByteSize()


class Stage:
    """A temporary folder of weights, and of light models that refer to them. A weight is written only once."""

    def __init__(self, folder: Path) -> None:
        self.weights = folder / _WEIGHTS
        self.weights.touch()
        self._written: dict[int, tuple[weakref.ref[ir.TensorProtocol], ir.ExternalTensor]] = {}

    def skeleton(self, model: ir.Model) -> onnx.ModelProto:
        light = model.clone()
        with self.weights.open("ab") as file:
            for value in _weights(light):
                tensor = stored(value)
                known = self._written.get(id(tensor))
                if known is None or known[0]() is not tensor:
                    known = self._written[id(tensor)] = weakref.ref(tensor), _append(file, _WEIGHTS, tensor)
                value.const_value = known[1]
        return ir.to_proto(light)

    def write(self, skeleton: onnx.ModelProto) -> Path:
        path = self.weights.with_name("model.onnx")
        path.write_bytes(skeleton.SerializeToString())
        return path


@contextmanager
def staging() -> Iterator[Stage]:
    with tempfile.TemporaryDirectory(prefix="calibrant-", ignore_cleanup_errors=True) as folder:
        try:
            yield Stage(Path(folder))
        except OSError as error:
            if error.errno not in (27, 28, 122):  # file too large, disk full, quota
                raise
            raise CalibrantError(
                f"Cannot write to {Path(folder).parent}: {error.strerror}. Free some space, or set TMPDIR."
            ) from error


def _weights(model: ir.Model) -> list[ir.Value]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return [value for value in values if stored(value).dtype != ir.DataType.STRING and stored(value).nbytes >= LARGE]


def _append(file: BinaryIO, location: str, tensor: ir.TensorProtocol) -> ir.ExternalTensor:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset = file.tell()
    file.write(tensor.tobytes())
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=tensor.name or "")
