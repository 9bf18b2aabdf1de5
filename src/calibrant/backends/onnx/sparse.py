"""Sparse initializers, which onnx-ir would drop."""

import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from calibrant.backends.onnx.edit import all_nodes, lazy_tensor


def add_sparse_weights(model: ir.Model, proto: onnx.ModelProto) -> None:
    """Add the proto's sparse initializers to the model, as tensors that become dense when they are read."""
    if not proto.graph.sparse_initializer:
        return
    read = {value.name: value for node in all_nodes(model) for value in node.inputs if value is not None}
    for sparse in proto.graph.sparse_initializer:
        if (value := read.get(sparse.values.name)) is not None:
            value.const_value = _dense(sparse)
            model.graph.register_initializer(value)


def _dense(sparse: onnx.SparseTensorProto) -> ir.TensorProtocol:
    shape = tuple(sparse.dims)

    def read() -> np.ndarray:
        values = numpy_helper.to_array(sparse.values)
        indices = numpy_helper.to_array(sparse.indices)
        if indices.ndim > 1:  # a row of coordinates for each value
            indices = np.ravel_multi_index(tuple(indices.T), shape)
        dense = np.zeros(math.prod(shape), values.dtype)
        dense[indices] = values
        return dense.reshape(shape)

    if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
        raise ValueError(f"the sparse weight {sparse.values.name!r} is stored in another file")
    return lazy_tensor(read, shape, ir.DataType(sparse.values.data_type), sparse.values.name)
