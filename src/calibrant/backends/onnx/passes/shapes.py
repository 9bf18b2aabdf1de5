"""Fixes the sizes of a model's inputs, and computes all that then no longer depends on the data."""

from collections.abc import Mapping

import onnx_ir as ir

from calibrant.backends.onnx.edit import all_nodes
from calibrant.backends.onnx.normalize import with_types
from calibrant.backends.onnx.passes.constants import fold_constants
from calibrant.backends.onnx.rewriting import Rewriter, rewrite


def set_input_shapes(model: ir.Model, input_shapes: Mapping[str, tuple[int, ...]]) -> None:
    for value in model.graph.inputs:
        if value.name is not None and value.name in input_shapes:
            value.shape = ir.Shape(input_shapes[value.name])


def fix_shapes(model: ir.Model, input_shapes: Mapping[str, tuple[int, ...]]) -> ir.Model:
    """A folded size lets ONNX infer further ones, so the two steps take turns until no Shape is left to fold."""
    declared = [output.shape for output in model.graph.outputs]
    set_input_shapes(model, input_shapes)
    while True:
        model = _with_inferred_outputs(model)
        has_folded = rewrite(model, {"Shape": _as_constant})
        fold_constants(model, {node.op_type for node in all_nodes(model)})
        if not has_folded:
            break
    for output, shape in zip(model.graph.outputs, declared, strict=True):
        if output.shape is None:
            output.shape = shape
    return model


def _with_inferred_outputs(model: ir.Model) -> ir.Model:
    """The names of free sizes would otherwise stay on the outputs."""
    for output in model.graph.outputs:
        if output.producer() and output.shape is not None and not output.shape.is_static():
            output.shape = None
    return with_types(model)


def _as_constant(new: Rewriter) -> list[ir.Value] | None:
    x = new.node.inputs[0]
    if x is None or x.shape is None or not x.shape.is_static() or new.node.outputs[0].is_graph_output():
        return None
    sizes = x.shape.numpy()
    if min(sizes, default=0) < 0:  # some exporters write a free size so
        return None
    attributes = new.node.attributes
    return [new.integers(sizes[attributes.get_int("start", 0) : attributes.get_int("end", len(sizes))])]
