"""Opens a model as a private copy, so that nothing done later can change the user's."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import xxhash
from google.protobuf.message import DecodeError

from calibrant.backends.onnx.edit import all_nodes, lazy_tensor
from calibrant.backends.onnx.limits import check_functions, check_tensor
from calibrant.backends.onnx.save import stored_size
from calibrant.backends.onnx.sparse import add_sparse_weights
from calibrant.data import InputSpec
from calibrant.errors import CalibrantError
from calibrant.files import read_bytes

MAX_FILE_BYTES = 2 << 30  # protobuf's own limit; larger models keep their weights beside the file
_MALFORMED = (DecodeError, ValueError, TypeError, LookupError, RuntimeError, AssertionError)


@dataclass(eq=False)
class LoadedModel:
    model: ir.Model
    name: str
    files: list[Path] = field(default_factory=list)  # the model's own, then those of its external data

    @property
    def size(self) -> int:
        """In bytes, as stored."""
        if self.files:
            return sum(file.stat().st_size for file in self.files)
        return stored_size(self.model)

    @property
    def specs(self) -> list[InputSpec]:
        return [self._spec(value) for value in self.model.graph.inputs if not value.is_initializer()]

    def fingerprint(self) -> str:
        """Of the graph and its weights, however they are stored."""
        digest = xxhash.xxh3_128()
        for node in all_nodes(self.model):
            names = [value and value.name for value in (*node.inputs, *node.outputs)]
            plain = [
                (a.name, a.value) for a in node.attributes.values() if a.type.name.startswith(("INT", "FLOAT", "STR"))
            ]
            digest.update(repr((node.op_type, names, sorted(plain))).encode())
        for _, tensor in _tensors(self.model):
            text = tensor.dtype == ir.DataType.STRING
            digest.update(repr(tensor.numpy().tolist()).encode() if text else tensor.tobytes())
        return digest.hexdigest()

    def _spec(self, value: ir.Value) -> InputSpec:
        if not isinstance(value.type, ir.TensorType):
            raise CalibrantError(f"Input {value.name!r} of {self.name} is not a tensor. Export it with tensor inputs.")
        sizes = [(size if size > 0 else None) if isinstance(size, int) else size.value for size in value.shape or ()]
        return InputSpec(str(value.name), value.type.dtype.numpy(), None if value.shape is None else tuple(sizes))


def load(model: Any) -> LoadedModel:
    """From a path, a ModelProto or an onnx_ir.Model."""
    if isinstance(model, LoadedModel):
        return model
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    if path is None and not isinstance(model, onnx.ModelProto | ir.Model):
        raise CalibrantError(
            f"{type(model).__name__} is not a model. Give an ONNX file's path, a ModelProto or a torch.nn.Module."
        )
    name = str(path or "the model")
    try:
        if path:
            model = onnx.ModelProto.FromString(read_bytes(path, MAX_FILE_BYTES))
        source = LoadedModel(
            model.clone() if isinstance(model, ir.Model) else ir.from_proto(model), name, [path] if path else []
        )
        if not source.model.graph.outputs or not source.model.opset_imports:
            raise ValueError("it has no outputs or no opset")
        check_functions(source.model)
        if isinstance(model, onnx.ModelProto):
            add_sparse_weights(source.model, model)
        for holder, tensor in list(_tensors(source.model)):
            own = _own_tensor(source, tensor)
            if isinstance(holder, ir.Value):
                holder.const_value = own
            else:
                holder[0].attributes[holder[1]] = ir.AttrTensor(holder[1], own)
    except CalibrantError:
        raise
    except _MALFORMED as error:
        raise CalibrantError(
            f"{name} is damaged, truncated or not an ONNX model ({error}). Download or export it again."
        ) from error
    return source


def _tensors(model: ir.Model) -> Iterator[tuple[ir.Value | tuple[ir.Node, str], ir.TensorProtocol]]:
    for graph in model.graphs():
        yield from (
            (value, value.const_value) for value in graph.initializers.values() if value.const_value is not None
        )
    for node in all_nodes(model):
        for name, attribute in node.attributes.items():
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                yield (node, name), attribute.as_tensor()


def _own_tensor(source: LoadedModel, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    shape, dtype, name = tensor.shape.numpy(), tensor.dtype, tensor.name
    if dtype == ir.DataType.STRING:
        return ir.StringTensor(tensor.numpy(), name=name)
    check_tensor(tensor)
    file = _external_file(source, tensor) if isinstance(tensor, ir.ExternalTensor) else None

    def read() -> Any:
        try:
            if file is None:
                return tensor.numpy() if dtype.bitwidth >= 8 else ir.Tensor(tensor.numpy(), dtype)
            raw = np.fromfile(file, np.uint8, tensor.nbytes, offset=getattr(tensor, "offset", 0) or 0)
            return (
                raw.view(dtype.numpy()).reshape(shape)
                if dtype.bitwidth >= 8
                else ir.PackedTensor(raw, dtype, shape=shape)
            )
        except (OSError, *_MALFORMED) as error:
            raise CalibrantError(
                f"{source.name}: the weight {name!r} is damaged ({error}). Export it again."
            ) from error

    return lazy_tensor(read, shape, dtype, name)


def _external_file(source: LoadedModel, tensor: ir.ExternalTensor) -> Path:
    if not source.files and not tensor.base_dir:
        raise CalibrantError(f"The weight {tensor.name!r} lies in a file that was not loaded. Give the model's path.")
    folder = (source.files[0].parent if source.files else Path(tensor.base_dir)).resolve()
    file = folder / tensor.location
    # Hugging Face's cache links each file of a snapshot to a blob of the same repository.
    cached = re.match(r"(.*[/\\]models--[^/\\]+)[/\\]snapshots[/\\]", str(folder))
    home = Path(cached[1]) if cached else folder
    if not (Path(os.path.normpath(file)).is_relative_to(folder) and file.resolve().is_relative_to(home)):
        raise CalibrantError(
            f"{source.name} keeps {tensor.name!r} in {tensor.location}, outside its own folder. Move it there."
        )
    if not file.is_file() or not 0 <= (tensor.offset or 0) <= file.stat().st_size - tensor.nbytes:
        raise CalibrantError(f"{source.name} needs {file}, which is missing or truncated. Copy it beside the model.")
    if source.files and file not in source.files:
        source.files.append(file)
    return file
