"""Makes a float16 model compute in float32, which is what integer kernels read and write. Its interface is kept."""

from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import Editor, all_nodes, all_values, lazy_tensor

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def widen(model: ir.Model) -> None:
    values = [value for graph in model.graphs() for value in all_values(graph)]
    if not any(value.const_value is not None and value.const_value.dtype == _HALF for value in values):
        return
    inputs, outputs = (
        [v for v in dict.fromkeys(side) if v.dtype == _HALF] for side in (model.graph.inputs, model.graph.outputs)
    )
    for value in values:
        if value.const_value is not None and value.const_value.dtype == _HALF:
            value.const_value, value.dtype = _widened(value.const_value), _FLOAT
        elif value.type is not None and value.dtype == _HALF and value not in inputs:
            value.type = _widened_type(value.type)
    for node in all_nodes(model):
        for name, attribute in node.attributes.items():
            if name in ("to", "dtype", "output_dtype") and attribute.value == _HALF:
                node.attributes[name] = ir.AttrInt64(name, _FLOAT)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _HALF:
                node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))
    editor = Editor(model)
    for value in inputs:
        uses = value.uses()
        wide = editor.add(model.graph, "Cast", [value], f"{value.name}_float32", to=_FLOAT)
        for reader, index in uses:
            reader.replace_input_with(index, wide)
    for value in (value for value in outputs if value not in inputs):
        uses = value.uses()
        narrow = editor.add(model.graph, "Cast", [value], f"{value.name}_float16", to=_HALF)
        editor.take_over(value, narrow, "_float32")
        narrow.type = ir.TensorType(_HALF)
        for reader, index in uses:
            reader.replace_input_with(index, value)
    editor.finish()


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return lazy_tensor(lambda: tensor.numpy().astype(np.float32), tensor.shape.numpy(), _FLOAT, tensor.name)


def _widened_type(kind: Any) -> Any:
    return ir.TensorType(_FLOAT) if isinstance(kind, ir.TensorType) else type(kind)(_widened_type(kind.elem_type))
