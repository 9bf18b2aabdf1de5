"""Opens a model as a private copy, so that nothing done later can change the user's."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from calibrant.backends.onnx.caches import head_sizes
from calibrant.backends.onnx.describe import describe
from calibrant.backends.onnx.limits import check_functions
from calibrant.backends.onnx.maps import from_proto
from calibrant.backends.onnx.normalize import flattened
from calibrant.backends.onnx.save import stored_size
from calibrant.backends.onnx.sparse import add_sparse_weights
from calibrant.backends.onnx.weights import MALFORMED, own_weights
from calibrant.data import InputSpec
from calibrant.data.declared import Declared, declared_by
from calibrant.data.states import with_states
from calibrant.errors import CalibrantError
from calibrant.support.files import read_bytes

MAX_FILE_BYTES = 2 << 30  # protobuf's own limit; larger models keep their weights beside the file


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """A model as it was given or written, with the name that messages call it by."""

    model: ir.Model
    name: str
    files: Sequence[Path] = ()  # the model's own, then those of its external data

    @property
    def size(self) -> int:
        """In bytes, as stored."""
        if self.files:
            return sum(file.stat().st_size for file in self.files)
        return stored_size(self.model)

    @cached_property
    def specs(self) -> list[InputSpec]:
        """What a batch must hold."""
        graph = self.model.graph
        inputs = [self._spec(value) for value in graph.inputs if not value.is_initializer()]
        outputs = [self._spec(value) for value in graph.outputs if isinstance(value.type, ir.TensorType)]
        return with_states(inputs, outputs, lambda: describe(flattened(self.model)))

    @cached_property
    def _head_sizes(self) -> dict[str, int]:
        return head_sizes(self.model)

    @cached_property
    def _declared(self) -> Declared:
        gives_boxes = len(self.model.graph.outputs[0].shape or ()) == 3
        return declared_by(self.model.metadata_props, self.files, gives_boxes)

    def _spec(self, value: ir.Value) -> InputSpec:
        if not isinstance(value.type, ir.TensorType):
            raise CalibrantError(f"Input {value.name!r} of {self.name} is not a tensor. Export it with tensor inputs.")
        shape = None if value.shape is None else tuple(map(_spec_size, value.shape))
        if shape and value.name in self._head_sizes:
            shape = (*shape[:-1], self._head_sizes[value.name])
        return InputSpec(str(value.name), value.type.dtype.numpy(), shape, declared=self._declared)


def _spec_size(size: int | ir.SymbolicDim) -> int | str | None:
    if isinstance(size, ir.SymbolicDim):
        return size.value
    return size if size > 0 else None  # some exporters write a free size as 0 or -1


def load(model: Any, name: str | None = None) -> LoadedModel:
    """Open a model. Its weights are read when they are needed.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model. A `LoadedModel` is returned as it is.
        name: What messages call it. By default its path.
    """
    if isinstance(model, LoadedModel):
        return model
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    if path is None and not isinstance(model, onnx.ModelProto | ir.Model):
        raise CalibrantError(
            f"{type(model).__name__} is not a model. Give an ONNX file's path, a ModelProto or a torch.nn.Module."
        )
    name = name or str(path or "the model")
    try:
        if path:
            model = onnx.ModelProto.FromString(read_bytes(path, MAX_FILE_BYTES))
        copy = model.clone() if isinstance(model, ir.Model) else _from_proto(model)
        if not copy.graph.outputs or not copy.opset_imports:
            raise ValueError("it has no outputs or no opset")
        check_functions(copy)
        data_files = own_weights(copy, name, path)
    except CalibrantError:
        raise
    except MALFORMED as error:
        raise CalibrantError(
            f"{name} is damaged, truncated or not an ONNX model ({error}). Download or export it again."
        ) from error
    return LoadedModel(copy, name, tuple(dict.fromkeys([path, *data_files])) if path else ())


def _from_proto(proto: onnx.ModelProto) -> ir.Model:
    model = from_proto(proto)
    add_sparse_weights(model, proto)
    return model
