"""The tensors that preparing folds away. Calibrant needs no ranges for them, but a table for another tool does."""

from collections.abc import Collection

import onnx_ir as ir

from calibrant.backends.onnx.edit import Editor, is_stored
from calibrant.backends.onnx.passes.constants import constant_values


def float_results(given: ir.Model, unfolded: ir.Model) -> frozenset[str]:
    """The float tensors that a node of the given model's main graph gives, be it only a Constant.

    `unfolded` is that model flattened and typed, so its Constant nodes have become initializers.
    """
    names = {value.name for node in given.graph for value in node.outputs}
    values = [*unfolded.graph.initializers.values(), *(value for node in unfolded.graph for value in node.outputs)]
    floats = (value for value in values if value.type == ir.TensorType(ir.DataType.FLOAT))
    return frozenset(str(value.name) for value in floats if value.name in names)


def constant_names(model: ir.Model) -> set[str]:
    """The tensors that do not depend on the data."""
    return {str(value.name) for value in constant_values(model)}


def pruned_to(model: ir.Model, tensors: Collection[str]) -> ir.Model:
    """A copy that computes just these tensors of the main graph. A node gives each, even if it is stored."""
    model = model.clone()
    editor = Editor(model)
    model.graph.outputs.clear()
    for name in sorted(tensors):
        value = editor.values[name]
        if is_stored(value):
            editor.take_over(value, editor.add(model.graph, "Identity", [value], f"{name}^copy"), "^stored")
        model.graph.outputs.append(editor.values[name])
    editor.finish()
    return model
