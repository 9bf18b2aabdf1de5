"""One form for what exporters write in many: no functions, all constants in the main graph, every name unique."""

from collections.abc import Callable, Iterable
from typing import Any

import onnx
import onnx.version_converter
import onnx_ir as ir
import onnx_ir.passes.common as passes

from calibrant.backends.onnx.edit import LARGE, all_nodes, all_values, is_op, is_stored, stored
from calibrant.errors import CalibrantError


def flattened(model: ir.Model) -> ir.Model:
    """A copy in that form."""
    model = model.clone()
    if model.functions:
        passes.InlinePass()(model)
        passes.RemoveUnusedFunctionsPass()(model)
        passes.RemoveUnusedOpsetsPass()(model)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    model.opset_imports.setdefault("", 13)
    model.ir_version = max(model.ir_version, 4)  # before it, every weight had to be an input too
    model.graph.sort()
    passes.RemoveInitializersFromInputsPass()(model)
    _gather_constants(model)
    return model


def at_opset(model: ir.Model, opset: int) -> ir.Model:
    """The model itself if its opset is at least this, otherwise a converted copy."""
    current = model.opset_imports[""]
    if current < opset:
        try:
            model = _without_weights(model, lambda proto: onnx.version_converter.convert_version(proto, opset))
        except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
            raise CalibrantError(
                f"This needs opset {opset}, and the model could not be converted from opset {current} ({error}). "
                f"Export it again at opset {opset} or later."
            ) from error
        _gather_constants(model)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", model.opset_imports[""])], True)
    model.ir_version = max(model.ir_version, needed)
    return model


def with_types(model: ir.Model) -> ir.Model:
    """A copy with the types and shapes that can be inferred."""
    for node in all_nodes(model):  # inference stops at custom operators; a weight tells the type again
        weight = next(filter(is_stored, node.inputs[:2]), None)
        if weight is not None and is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul"):
            for value in (*node.inputs[:2], *node.outputs):
                if value is not None and value.type is None:
                    value.dtype = stored(weight).dtype
    try:
        return _without_weights(model, lambda proto: onnx.shape_inference.infer_shapes(proto, data_prop=True))
    except onnx.shape_inference.InferenceError:
        return model


def _without_weights(model: ir.Model, change: Callable[[onnx.ModelProto], onnx.ModelProto]) -> ir.Model:
    """ONNX's own tools copy the whole model several times, and stop at 2 GB, so they get its weights as inputs."""
    light, weights = model.clone(), {}
    for name, value in list(light.graph.initializers.items()):
        tensor = stored(value)
        value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
        if tensor.dtype != ir.DataType.STRING and tensor.nbytes >= LARGE:
            weights[name], value.const_value = tensor, None
            light.graph.inputs.append(light.graph.initializers.pop(name))
    changed = ir.from_proto(change(ir.to_proto(light)))
    for value in changed.graph.inputs:
        if value.name in weights:
            value.const_value = weights[value.name]
            changed.graph.register_initializer(value)
    passes.RemoveInitializersFromInputsPass()(changed)
    for ours, theirs in zip(changed.graph.outputs, model.graph.outputs, strict=True):
        ours.shape = ours.shape if theirs.shape is None else theirs.shape
    changed.metadata_props.update(model.metadata_props)
    return changed


def _gather_constants(model: ir.Model) -> None:
    graphs = list(model.graphs())
    _make_unique([value for graph in graphs for value in all_values(graph) if value.name or value.uses()], "value")
    _make_unique([node for graph in graphs for node in graph], "node")
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)


def _make_unique(named: Iterable[Any], fallback: str) -> None:
    """The first to bear a name keeps it, and the main graph comes first."""
    taken, seen = {item.name for item in named}, set()
    for index, item in enumerate(named):
        if not item.name or item.name in seen:
            name = f"{item.name or getattr(item, 'op_type', fallback)}_{index}"
            while name in taken:
                name += "_"
            item.name = name
            taken.add(name)
        seen.add(item.name)
