"""One form for what exporters write in many: no functions, all constants in the main graph, every name unique."""

from collections.abc import Callable, Sequence

import onnx
import onnx.version_converter
import onnx_ir as ir
import onnx_ir.passes.common as passes

from calibrant.backends.onnx.edit import all_nodes, all_values, is_large, is_op, is_stored, stored, stored_shape
from calibrant.backends.onnx.maps import from_proto
from calibrant.backends.onnx.translations import FIRST_STOP, hide_from_converter, translate_hidden
from calibrant.core.network.operators import WEIGHTED
from calibrant.errors import CalibrantError

_DEFAULT_OPSET = 13  # for a model that uses no standard operator yet
_FIRST_IR_WITH_PLAIN_WEIGHTS = 4  # before it, every weight had to be an input too


def flattened(model: ir.Model) -> ir.Model:
    """A copy of the model in that form."""
    model = model.clone()
    if model.functions:
        passes.InlinePass()(model)
        passes.RemoveUnusedFunctionsPass()(model)
        passes.RemoveUnusedOpsetsPass()(model)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    model.opset_imports.setdefault("", _DEFAULT_OPSET)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_PLAIN_WEIGHTS)
    passes.TopologicalSortPass()(model)
    passes.RemoveInitializersFromInputsPass()(model)
    _gather_constants(model)
    return model


def at_opset(model: ir.Model, opset: int) -> ir.Model:
    """The flattened model itself if its opset is at least this, otherwise a converted copy."""
    for stop in sorted({min(FIRST_STOP, opset), opset}):
        if model.opset_imports[""] < stop:
            model = _converted(model, stop)
    standard = onnx.helper.make_opsetid("", model.opset_imports[""])
    model.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for([standard], ignore_unknown=True))
    return model


def with_types(model: ir.Model) -> ir.Model:
    """A copy of a flattened model, with the types and shapes that ONNX can infer."""
    _take_types_from_weights(model)
    try:
        return _through_proto(model, lambda proto: onnx.shape_inference.infer_shapes(proto, data_prop=True))
    except onnx.shape_inference.InferenceError:
        return model


def without_weights(model: ir.Model) -> ir.Model:
    """A copy of a flattened model that takes its large weights as inputs."""
    light = model.clone()
    for name, value in list(light.graph.initializers.items()):
        value.dtype = stored(value).dtype
        value.shape = ir.Shape(stored_shape(value))
        if is_large(stored(value)):
            value.const_value = None
            light.graph.inputs.append(light.graph.initializers.pop(name))
    return light


def _converted(model: ir.Model, opset: int) -> ir.Model:
    current = model.opset_imports[""]
    model = model.clone()
    hide_from_converter(model, opset)
    try:
        model = _through_proto(model, lambda proto: onnx.version_converter.convert_version(proto, opset))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise CalibrantError(
            f"This needs opset {opset}, and the model could not be converted from opset {current} ({error}). "
            f"Export it again at opset {opset} or later."
        ) from error
    _gather_constants(model)
    translate_hidden(model, current)
    return model


def _take_types_from_weights(model: ir.Model) -> None:
    """ONNX's inference stops at an operator that it does not know. The next layer's weight tells the type again."""
    for node in all_nodes(model):
        factors = node.inputs[:2]
        weight = next(filter(is_stored, factors), None)
        if weight is None or not is_op(node, *WEIGHTED):
            continue
        for value in (*factors, *node.outputs):
            if value is not None and value.type is None:
                value.dtype = stored(weight).dtype


def _through_proto(model: ir.Model, tool: Callable[[onnx.ModelProto], onnx.ModelProto]) -> ir.Model:
    """Apply one of ONNX's own tools. They copy a model several times and stop at 2 GB, so they get no weights."""
    changed = from_proto(tool(ir.to_proto(without_weights(model))))
    for value in changed.graph.inputs:
        if value.name in model.graph.initializers:
            value.const_value = model.graph.initializers[str(value.name)].const_value
            changed.graph.register_initializer(value)
    passes.RemoveInitializersFromInputsPass()(changed)
    for output, declared in zip(changed.graph.outputs, model.graph.outputs, strict=True):
        if declared.shape is not None:
            output.shape = declared.shape
        if output.type is None:  # it may hold maps
            output.metadata_props.update(declared.metadata_props)
    changed.metadata_props.update(model.metadata_props)
    return changed


def _gather_constants(model: ir.Model) -> None:
    graphs = list(model.graphs())
    _make_names_unique([value for graph in graphs for value in all_values(graph) if value.name or value.uses()])
    _make_names_unique([node for graph in graphs for node in graph])
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)


def _make_names_unique(items: Sequence[ir.Value | ir.Node]) -> None:
    """The first to bear a name keeps it. Stored plans hold the new names, so the scheme must not change.

    onnx-ir's NameFixPass would let two branches use the same name.
    """
    taken = {item.name for item in items}
    seen = set()
    for index, item in enumerate(items):
        if not item.name or item.name in seen:
            stem = item.op_type if isinstance(item, ir.Node) else "value"
            name = f"{item.name or stem}_{index}"
            while name in taken:
                name += "_"
            item.name = name
            taken.add(name)
        seen.add(item.name)
