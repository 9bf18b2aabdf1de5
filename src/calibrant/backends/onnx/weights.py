"""Gives a loaded model weights of its own, which are read only when they are needed."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from google.protobuf.message import DecodeError

from calibrant.backends.onnx.edit import all_nodes, lazy_tensor
from calibrant.backends.onnx.limits import check_tensor
from calibrant.errors import CalibrantError
from calibrant.support.files import stays_inside

# What protobuf, onnx-ir and NumPy raise on a damaged model.
MALFORMED = (DecodeError, ValueError, TypeError, LookupError, RuntimeError, AssertionError)


def own_weights(model: ir.Model, name: str, path: Path | None) -> list[Path]:
    """Replace every tensor by a lazy one, and return the files of external data that they are read from.

    Saving renames tensors, so without this the user's own would change. `path` is the model's file, if it has one.
    """
    files: dict[Path, None] = {}

    def own(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.STRING:
            return ir.StringTensor(tensor.numpy(), name=tensor.name)
        check_tensor(tensor)
        file = None
        if isinstance(tensor, ir.ExternalTensor):
            file = _external_file(tensor, name, path)
            files[file] = None
        return _lazy(tensor, file, name)

    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = own(value.const_value)
    for node in all_nodes(model):
        for key, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                node.attributes[key] = ir.AttrTensor(key, own(attribute.as_tensor()))
    return list(files)


def _lazy(tensor: ir.TensorProtocol, file: Path | None, model_name: str) -> ir.TensorProtocol:
    def read() -> Any:
        try:
            return _read_from_memory(tensor) if file is None else _read_from_file(tensor, file)
        except (OSError, *MALFORMED) as error:
            raise CalibrantError(
                f"{model_name}: the weight {tensor.name!r} is damaged ({error}). Export it again."
            ) from error

    return lazy_tensor(read, tensor.shape.numpy(), tensor.dtype, tensor.name)


def _read_from_memory(tensor: ir.TensorProtocol) -> Any:
    return ir.Tensor(tensor.numpy(), tensor.dtype) if _is_packed(tensor) else tensor.numpy()


def _read_from_file(tensor: Any, file: Path) -> Any:
    """Unlike onnx-ir's memory map, this leaves nothing in memory once the array is dropped."""
    raw = np.fromfile(file, np.uint8, tensor.nbytes, offset=tensor.offset or 0)
    if _is_packed(tensor):
        return ir.PackedTensor(raw, tensor.dtype, shape=tensor.shape.numpy())
    return raw.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())


def _is_packed(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype.bitwidth < 8


def _external_file(tensor: ir.ExternalTensor, model_name: str, path: Path | None) -> Path:
    """The file that holds a weight. It must lie in the model's folder, and be long enough."""
    if path is None and not tensor.base_dir:
        raise CalibrantError(f"The weight {tensor.name!r} lies in a file that was not loaded. Give the model's path.")
    folder = (Path(tensor.base_dir) if path is None else path.parent).resolve()
    file = folder / tensor.location
    if not (Path(os.path.normpath(file)).is_relative_to(folder) and stays_inside(file, folder)):
        raise CalibrantError(
            f"{model_name} keeps {tensor.name!r} in {tensor.location}, outside its own folder. Move it there."
        )
    if not file.is_file() or not 0 <= (tensor.offset or 0) <= file.stat().st_size - tensor.nbytes:
        raise CalibrantError(f"{model_name} needs {file}, which is missing or truncated. Copy it beside the model.")
    return file
