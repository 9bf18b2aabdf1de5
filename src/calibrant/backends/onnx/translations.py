"""The nodes that ONNX's version converter refuses, or turns into something that ONNX Runtime computes differently.

They are hidden from it in a domain of their own. Afterwards each is translated here, or comes back as it was.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir

from calibrant.backends.onnx import retired
from calibrant.backends.onnx.edit import all_nodes, input_at, is_op, is_stored, is_stored_float, stored
from calibrant.backends.onnx.rewriting import Rewriter, Rule, rewrite

FIRST_STOP = 13  # older models are brought to this opset first, since most translations are written in it
_HIDDEN = "calibrant.hidden"


def hide_from_converter(model: ir.Model, target: int) -> None:
    """Move those nodes out of the standard domain, before the model is converted to the `target` opset."""
    opset = model.opset_imports[""]
    for node in all_nodes(model):
        if node.domain == "" and _is_beyond_converter(node, opset, target):
            node.domain = _HIDDEN
            model.opset_imports[_HIDDEN] = 1


def translate_hidden(model: ir.Model, source: int) -> None:
    """Finish the conversion of a model from the `source` opset."""
    if source < 11:
        _match_types_of_bounds(model)
        _keep_grid_of_resize(model)
    if _HIDDEN not in model.opset_imports:
        return
    rules: Mapping[str, Rule] = {
        **retired.RULES,
        "BatchNormalization": _batch_norm_for_each_element,
        "Dropout": partial(_dropout_with_mask, source=source),
        "GroupNormalization": _group_norm,
        "Hardmax": _hardmax,
        "Resize": _resize,
    }
    rewrite(model, {f"{_HIDDEN}.{kind}": rule for kind, rule in rules.items()})
    for node in all_nodes(model):
        if node.domain == _HIDDEN:
            node.domain = ""
    del model.opset_imports[_HIDDEN]


def _is_beyond_converter(node: ir.Node, opset: int, target: int) -> bool:
    attributes = node.attributes
    if not onnx.defs.has(node.op_type, opset):  # a retired operator, or one of ONNX Runtime's own
        return True
    match node.op_type:
        case "Resize" if opset == 10:
            return attributes.get_string("mode", "nearest") == "nearest" and not _only_grows(node.inputs[1])
        case "Resize":
            return attributes.get_string("coordinate_transformation_mode") == "tf_half_pixel_for_nn"
        case "BatchNormalization":
            return attributes.get_int("spatial") == 0
        case "Dropout":
            return opset < 12 and any(mask.uses() or mask.is_graph_output() for mask in node.outputs[1:])
        case "GroupNormalization":
            return opset < 21 <= target
        case "Hardmax":
            return opset < 13
    return False


def _only_grows(scales: ir.Value | None) -> bool:
    return is_stored(scales) and bool((stored(scales).numpy() >= 1).all())


def _resize(new: Rewriter) -> list[ir.Value] | None:
    """At opset 10, the nearest pixel is rounded down along the axes that grow, and up along those that shrink."""
    if "coordinate_transformation_mode" in new.node.attributes:  # of a later opset; the runtime still knows its mode
        return None
    x, scales = new.node.inputs
    grid = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric"}
    if is_stored(scales):
        shrinking = new.constant(np.minimum(stored(scales).numpy(), 1))
        growing = new.constant(np.maximum(stored(scales).numpy(), 1))
    else:
        shrinking = new.op("Min", scales, new.constant(1))
        growing = new.op("Max", scales, new.constant(1))
    shrunk = new.op_with_old_name("Resize", x, None, shrinking, nearest_mode="ceil", **grid)
    if is_stored(growing) and (stored(growing).numpy() == 1).all():
        return [shrunk]
    return [new.op("Resize", shrunk, None, growing, nearest_mode="floor", **grid)]


def _batch_norm_for_each_element(new: Rewriter) -> list[ir.Value]:
    """With spatial=0, the parameters have the shape of one sample."""
    x, gain, shift, mean, variance = new.node.inputs
    epsilon = new.like(new.node.attributes.get_float("epsilon", 1e-5), variance)
    scale = new.op("Div", gain, new.op("Sqrt", new.op("Add", variance, epsilon)))
    return [new.op("Add", new.op_with_old_name("Mul", new.op("Sub", x, mean), scale), shift)]


def _dropout_with_mask(new: Rewriter, source: int) -> list[ir.Value]:
    """Before opset 12 the runtime fills the mask with zeros, and before opset 10 it has the type of the data."""
    x = new.node.inputs[0]
    zero = new.like([0], x).const_value if source < 10 else ir.tensor(np.zeros(1, bool))
    return [new.op_with_old_name("Identity", x), new.op("ConstantOfShape", new.op("Shape", x), value=zero)]


def _group_norm(new: Rewriter) -> list[ir.Value]:
    """Opset 21 wants a gain and a shift for each channel, where opset 18 has them for each group."""
    x = new.node.inputs[0]
    channels = x.shape[1] if x is not None and x.shape is not None else None
    groups = new.integers([new.node.attributes["num_groups"].as_int()])
    group_size = new.op("Div", new.op("Shape", x, start=1, end=2), groups)
    grouped_shape = new.op("Concat", groups, group_size, axis=0)

    def for_each_channel(values: ir.Value | None) -> ir.Value:
        if values is not None and is_stored(values) and isinstance(channels, int):
            array = stored(values).numpy()
            return new.constant(array.repeat(channels // array.size), array.dtype)
        repeated = new.op("Expand", new.op("Unsqueeze", values, new.integers([1])), grouped_shape)
        return new.op("Reshape", repeated, new.integers([-1]))

    parameters = map(for_each_channel, new.node.inputs[1:])
    return [new.op_with_old_name("GroupNormalization", x, *parameters, **new.attributes("num_groups", "epsilon"))]


def _hardmax(new: Rewriter) -> list[ir.Value]:
    """Before opset 13 it works on all axes from `axis` on, as one."""
    x = new.node.inputs[0]
    rows = new.op("Flatten", x, axis=new.node.attributes.get_int("axis", 1))
    return [new.op("Reshape", new.op_with_old_name("Hardmax", rows), new.op("Shape", x))]


def _keep_grid_of_resize(model: ir.Model) -> None:
    """Opset 11 moved the default grid by half a pixel, which older converters overlook."""
    for node in all_nodes(model):
        if is_op(node, "Resize") and "coordinate_transformation_mode" not in node.attributes:
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            node.attributes.add(ir.AttrString("nearest_mode", "floor"))


def _match_types_of_bounds(model: ir.Model) -> None:
    """The converter turns the attributes of Clip and Pad into float32 inputs, whatever type they act on."""
    for node in all_nodes(model):
        operand = input_at(node, 0)
        if not is_op(node, "Clip", "Pad") or operand is None or operand.dtype in (None, ir.DataType.FLOAT):
            continue
        for bound in filter(is_stored_float, node.inputs[1:]):
            assert bound is not None and operand.dtype is not None
            with np.errstate(over="ignore"):
                bound.const_value = ir.tensor(stored(bound).numpy().astype(operand.dtype.numpy()))
            bound.dtype = operand.dtype
