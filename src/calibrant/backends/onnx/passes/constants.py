"""Computes the weights that an exporter left as small expressions of stored tensors."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import Editor, all_nodes, fixed_shape, input_at, is_op, is_stored, lazy_tensor, stored
from calibrant.backends.onnx.origins import note_origin
from calibrant.core.network.operators import CONTROL_FLOW, QDQ, WEIGHTED

# The operators whose constant inputs are quantized, rescaled or read by the planner.
WEIGHT_CONSUMERS = (*WEIGHTED, "Add", "BatchNormalization", "Clip", "Div", "Gather", "LayerNormalization", "Mul", "Sub")

_NEVER_FOLDED = (*QDQ, *CONTROL_FLOW, "Dropout", "Bernoulli", "Multinomial")
_KEEPING_ORDER = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_GROWING = ("ConstantOfShape", "Expand", "Range", "Tile")
_MOST_GROWTH = 1 << 16  # elements; a larger mask or table of positions is cheaper to compute than to store


def fold_constants(model: ir.Model, consumers: Collection[str] = WEIGHT_CONSUMERS) -> None:
    """Store the constant expressions that these kinds of operator read. The others are left to the runtime."""
    editor = Editor(model)
    nodes = list(all_nodes(model))
    needed = _needed_by(consumers, nodes)
    for node in nodes:
        if node in needed and all(value is None or is_stored(value) for value in node.inputs):
            _fold(editor, node)
    editor.finish()


def constant_values(model: ir.Model) -> set[ir.Value]:
    """The values that are stored, or that `fold_constants` could compute from stored ones."""
    computed = {value for node in _constant_nodes(list(all_nodes(model))) for value in node.outputs}
    return computed | set(model.graph.initializers.values())


def _constant_nodes(nodes: Sequence[ir.Node]) -> set[ir.Node]:
    constant: set[ir.Node] = set()
    for node in nodes:
        inputs = [value for value in node.inputs if value is not None]
        if _can_fold(node) and all(is_stored(value) or value.producer() in constant for value in inputs):
            constant.add(node)
    return constant


def _needed_by(consumers: Collection[str], nodes: Sequence[ir.Node]) -> set[ir.Node | None]:
    """The nodes of the constant expressions that those operators read."""
    constant = _constant_nodes(nodes)
    needed: set[ir.Node | None] = set()
    for node in reversed(nodes):
        if node in needed or (is_op(node, *consumers) and node not in constant):
            needed.update(producer for producer in node.predecessors() if producer in constant)
    return needed


def _can_fold(node: ir.Node) -> bool:
    if node.domain != "" or node.op_type in _NEVER_FOLDED:
        return False
    return not node.op_type.startswith(("Random", "Sequence"))


def _fold(editor: Editor, node: ir.Node) -> None:
    operand = input_at(node, 0)
    if operand is not None and _changes_nothing(node):
        for consumer, index in node.outputs[0].uses():
            consumer.replace_input_with(index, operand)
        return
    tensors = _rearranged(node) or _evaluated(editor.model, node)
    for output, tensor in zip(node.outputs, tensors, strict=False):
        if output.is_graph_output():
            continue
        folded = editor.constant(f"{output.name}_folded", tensor)
        editor.take_over(output, folded, "_computed")
        folded.type = ir.TensorType(tensor.dtype)
        folded.shape = ir.Shape(tensor.shape.numpy())
        if operand is not None:
            turns_matrix = node.op_type == "Transpose" and tuple(node.attributes.get_ints("perm", (1, 0))) == (1, 0)
            note_origin(folded, operand, transposed=turns_matrix)


def _changes_nothing(node: ir.Node) -> bool:
    """An Identity, or a cast to the type that its operand has."""
    return node.op_type == "Identity" or node.attributes.get_int("to") == stored(node.inputs[0]).dtype


def _rearranged(node: ir.Node) -> list[ir.TensorProtocol]:
    """The result of a node that only moves values, as a lazy tensor. Nothing for any other node."""
    if input_at(node, 0) is None:
        return []
    operand = stored(node.inputs[0])
    if node.op_type == "Transpose":
        sizes = operand.shape.numpy()
        order = node.attributes.get_ints("perm") or range(len(sizes))[::-1]
        return [lazy_tensor(lambda: operand.numpy().transpose(order), [sizes[axis] for axis in order], operand.dtype)]
    shape = fixed_shape(node.outputs[0])
    if node.op_type in _KEEPING_ORDER and shape is not None and node.outputs[0].dtype == ir.DataType.FLOAT:
        return [lazy_tensor(lambda: operand.numpy().astype(np.float32).reshape(shape), shape, ir.DataType.FLOAT)]
    return []


def _evaluated(model: ir.Model, node: ir.Node) -> list[ir.TensorProtocol]:
    """The node's results, or nothing if they cannot or should not be computed now."""
    from onnx.reference import ReferenceEvaluator  # slow to import

    inputs = {str(value.name): stored(value) for value in node.inputs if value is not None}
    if _grows_too_much(node, inputs.values()) or any(tensor.dtype == ir.DataType.STRING for tensor in inputs.values()):
        return []
    try:
        evaluator = ReferenceEvaluator(ir.to_proto(node), opsets=dict(model.opset_imports))
        results: Any = evaluator.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        dtypes = [value.dtype.numpy() if value.dtype else None for value in node.outputs]
        return [ir.Tensor(np.asarray(array, dtype)) for array, dtype in zip(results, dtypes, strict=False)]
    except Exception:  # the evaluator lacks some operators; the node then stays, and the runtime computes it
        return []


def _grows_too_much(node: ir.Node, inputs: Collection[ir.TensorProtocol]) -> bool:
    shape = fixed_shape(node.outputs[0])
    if shape is None:
        return node.op_type in _GROWING
    return math.prod(shape) > sum(tensor.size for tensor in inputs) + _MOST_GROWTH
