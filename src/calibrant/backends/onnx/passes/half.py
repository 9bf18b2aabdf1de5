"""Makes a float16 model compute in float32, which is what integer kernels read and write. Its interface is kept."""

from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import Editor, all_nodes, all_values, lazy_tensor

_HALF = ir.DataType.FLOAT16
_FLOAT = ir.DataType.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def widen(model: ir.Model) -> None:
    """If the model has float16 weights, turn all of its float16 into float32, with casts at its inputs and outputs."""
    values = [value for graph in model.graphs() for value in all_values(graph)]
    if not any(map(_is_half_constant, values)):
        return
    inputs = [value for value in model.graph.inputs if value.dtype == _HALF]
    outputs = [value for value in dict.fromkeys(model.graph.outputs) if value.dtype == _HALF and value not in inputs]
    for value in values:
        if value not in inputs:
            _widen_value(value)
    for node in all_nodes(model):
        _widen_attributes(node)
    editor = Editor(model)
    for value in inputs:
        _cast_input(editor, value)
    for value in outputs:
        _cast_output(editor, value)
    editor.finish()


def _is_half_constant(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.dtype == _HALF


def _widen_value(value: ir.Value) -> None:
    if value.const_value is not None and _is_half_constant(value):
        value.const_value = _widened(value.const_value)
        value.dtype = _FLOAT
    elif value.dtype == _HALF:
        value.type = _widened_type(value.type)


def _widen_attributes(node: ir.Node) -> None:
    for name, attribute in node.attributes.items():
        if name in _TYPE_ATTRIBUTES and attribute.value == _HALF:
            node.attributes[name] = ir.AttrInt64(name, _FLOAT)
        elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _HALF:
            node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))


def _cast_input(editor: Editor, value: ir.Value) -> None:
    uses = value.uses()
    wide = editor.add(editor.model.graph, "Cast", [value], f"{value.name}_float32", to=_FLOAT)
    for consumer, index in uses:
        consumer.replace_input_with(index, wide)


def _cast_output(editor: Editor, value: ir.Value) -> None:
    """The cast takes the output's name. Consumers inside the model go on reading float32."""
    uses = value.uses()
    narrow = editor.add(editor.model.graph, "Cast", [value], f"{value.name}_float16", to=_HALF)
    editor.take_over(value, narrow, "_float32")
    narrow.type = ir.TensorType(_HALF)
    for consumer, index in uses:
        consumer.replace_input_with(index, value)


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return lazy_tensor(lambda: tensor.numpy().astype(np.float32), tensor.shape.numpy(), _FLOAT, tensor.name)


def _widened_type(kind: Any) -> Any:
    """A tensor type, or a sequence or optional of one."""
    if isinstance(kind, ir.TensorType):
        return ir.TensorType(_FLOAT)
    return type(kind)(_widened_type(kind.elem_type))
