"""Computes the weights that an exporter left as small expressions of stored tensors."""

import math
from itertools import product
from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import Editor, all_nodes, is_op, is_stored, lazy_tensor, stored
from calibrant.network.operators import WEIGHTED

_READ_WEIGHTS = (*WEIGHTED, "Add", "BatchNormalization", "Clip", "Div", "Gather", "LayerNormalization", "Mul", "Sub")
_NEVER = ("QuantizeLinear", "DequantizeLinear", "If", "Loop", "Scan", "Dropout", "Bernoulli", "Multinomial")
_RESHAPING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_MOST_GROWTH = 1 << 16  # elements; a larger mask or table of positions is cheaper to compute than to store


def fold_constants(model: ir.Model) -> None:
    editor = Editor(model)
    nodes = list(all_nodes(model))
    foldable: set[ir.Node] = set()
    for node in nodes:
        pure = node.domain == "" and node.op_type not in _NEVER and not node.op_type.startswith(("Random", "Sequence"))
        if pure and all(value is None or is_stored(value) or value.producer() in foldable for value in node.inputs):
            foldable.add(node)
    wanted: set[ir.Node | None] = set()
    for node in reversed(nodes):
        if node in wanted or (is_op(node, *_READ_WEIGHTS) and node not in foldable):
            wanted.update(value.producer() for value in node.inputs if value and value.producer() in foldable)
    for node in nodes:
        if node in wanted and all(value is None or is_stored(value) for value in node.inputs):
            _fold(editor, node)
    editor.finish()


def _fold(editor: Editor, node: ir.Node) -> None:
    first = node.inputs[0] if node.inputs else None
    if first is not None and (node.op_type == "Identity" or node.attributes.get_int("to") == stored(first).dtype):
        for reader, index in node.outputs[0].uses():
            reader.replace_input_with(index, first)
        return
    for output, tensor in zip(node.outputs, _evaluate(editor.model, node), strict=False):
        if output.is_graph_output():
            continue
        folded = editor.constant(f"{output.name}_folded", tensor)
        editor.take_over(output, folded, "_computed")
        folded.type, folded.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        if first is not None:
            folded.meta["source"] = first.meta.get("source", first.name)
            turned = node.op_type == "Transpose" and tuple(node.attributes.get_ints("perm", (1, 0))) == (1, 0)
            folded.meta["transposed"] = turned and "source" not in first.meta


def _evaluate(model: ir.Model, node: ir.Node) -> list[ir.TensorProtocol]:
    """Nothing if it cannot, or should not, be computed now."""
    tensors = {str(value.name): stored(value) for value in node.inputs if value is not None}
    first, result = next(iter(tensors.values()), None), node.outputs[0]
    shape = result.shape.numpy() if result.shape is not None and result.shape.is_static() else None
    if first is not None and node.op_type == "Transpose":
        order = node.attributes.get_ints("perm") or range(len(first.shape))[::-1]
        return [
            lazy_tensor(lambda: first.numpy().transpose(order), [first.shape.numpy()[i] for i in order], first.dtype)
        ]
    if first is not None and shape is not None and result.dtype == ir.DataType.FLOAT and node.op_type in _RESHAPING:
        return [lazy_tensor(lambda: first.numpy().astype(np.float32).reshape(shape), shape, ir.DataType.FLOAT)]
    room = sum(tensor.size for tensor in tensors.values()) + _MOST_GROWTH
    grows = node.op_type in ("ConstantOfShape", "Expand", "Range", "Tile")
    if (grows if shape is None else math.prod(shape) > room) or ir.DataType.STRING in (
        t.dtype for t in tensors.values()
    ):
        return []
    from onnx.reference import ReferenceEvaluator

    try:
        evaluator = ReferenceEvaluator(ir.to_proto(node), opsets=dict(model.opset_imports))
        outputs: Any = evaluator.run(None, {name: tensor.numpy() for name, tensor in tensors.items()})
        dtypes = [value.dtype.numpy() if value.dtype else None for value in node.outputs]
        return [ir.Tensor(np.asarray(array, dtype)) for array, dtype in zip(outputs, dtypes, strict=False)]
    except Exception:  # the evaluator lacks some operators; the node then stays, and the runtime computes it
        return []


def mark_tied_copies(model: ir.Model) -> None:
    """Exporters that fold constants store a tied head as a transposed copy of the embedding table."""
    nodes = list(all_nodes(model))
    tables = {node.inputs[0]: None for node in nodes if is_op(node, "Gather") and is_stored(node.inputs[0])}
    heads = [node.inputs[1] for node in nodes if is_op(node, "MatMul") and is_stored(node.inputs[1])]
    for table, head in product(tables, heads):
        if table is None or head is None or table is head or "source" in head.meta or len(stored(head).shape) != 2:
            continue
        if stored(table).shape.numpy() == stored(head).shape.numpy()[::-1]:
            rows, columns = stored(table).numpy(), stored(head).numpy()
            if np.array_equal(rows[:1], columns.T[:1]) and np.array_equal(rows, columns.T):
                head.meta["source"], head.meta["transposed"] = table.name, True
