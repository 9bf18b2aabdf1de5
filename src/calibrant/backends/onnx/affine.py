"""Gives each layer one plain weight and bias: Gemm's factors, and batch norm or the like after it, are folded in."""

import math

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import Editor, all_nodes, input_at, is_op, is_stored, lazy_tensor, set_input, stored

_FLOAT = ir.DataType.FLOAT


def fold_affine(model: ir.Model) -> None:
    editor = Editor(model)
    for node in list(all_nodes(model)):
        if (
            not is_op(node, "Conv", "ConvTranspose", "Gemm")
            or not _is_float(input_at(node, 1))
            or is_stored(node.inputs[0])
        ):
            continue
        if node.op_type == "Gemm":
            _plain_gemm(editor, node)
        while input_at(node, 2) is None or _is_float(node.inputs[2]):
            if not _absorb_next(editor, node):
                break
    editor.finish()


def _is_float(value: ir.Value | None) -> bool:
    return is_stored(value) and stored(value).dtype == _FLOAT


def _channels(node: ir.Node) -> int:
    shape = stored(node.inputs[1]).shape.numpy()
    if node.op_type == "ConvTranspose":
        return shape[1] * node.attributes.get_int("group", 1)
    return shape[node.op_type == "Gemm" and not node.attributes.get_int("transB", 0)]


def _plain_gemm(editor: Editor, node: ir.Node) -> None:
    alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    if node.attributes.get_int("transA", 0):
        set_input(node, 0, editor.add(node, "Transpose", node.inputs[:1], f"{node.name}_input", perm=[1, 0]))
        node.inputs[0].dtype = _FLOAT  # type: ignore[union-attr]
    for name in ("alpha", "beta", "transA"):
        node.attributes.pop(name, None)
    channels, bias = _channels(node), input_at(node, 2)
    if alpha != 1:
        _scale_weight(editor, node, np.full(channels, alpha, np.float32))
    if bias is None:
        return
    shape = stored(bias).shape.numpy() if is_stored(bias) else None
    if shape is not None and math.prod(shape[:-1]) == 1:
        if beta != 1 or shape != (channels,):
            _set_bias(editor, node, np.broadcast_to(stored(bias).numpy().ravel() * np.float32(beta), channels))
        return
    node.resize_inputs(2)
    if beta != 1:
        bias = editor.add(
            node, "Mul", [bias, editor.constant(f"{node.name}_beta", np.float32(beta))], f"{node.name}_bias"
        )
        bias.dtype = _FLOAT
    editor.take_over(node.outputs[0], editor.add(node, "Add", [node.outputs[0], bias], f"{node.name}_sum"), "_product")


def _absorb_next(editor: Editor, node: ir.Node) -> bool:
    output = node.outputs[0]
    if len(output.uses()) != 1 or output.is_graph_output():
        return False
    follower = output.consumers()[0]
    found = _affine(node, follower) if follower.graph is node.graph else None
    if found is None or not np.isfinite(found).all() or follower.graph is None:
        return False
    scale, shift = found
    if (scale != 1).any():
        _scale_weight(editor, node, scale.astype(np.float32))
    bias = input_at(node, 2)
    _set_bias(editor, node, shift + (0 if bias is None else stored(bias).numpy() * scale))
    editor.take_over(follower.outputs[0], output, "_folded")
    follower.graph.remove(follower, safe=True)
    return True


def _affine(node: ir.Node, follower: ir.Node) -> np.ndarray | None:
    """The factor and offset for each channel, if that is all the follower applies to the node's output."""
    channels, others = _channels(node), [value for value in follower.inputs if value is not node.outputs[0]]
    if not others or not all(map(_is_float, others)):
        return None
    if is_op(follower, "BatchNormalization") and follower.inputs[0] is node.outputs[0]:
        if len(follower.outputs) > 1 or follower.attributes.get_int("training_mode"):
            return None
        gamma, beta, mean, variance = (stored(value).numpy().astype(np.float64) for value in others)
        with np.errstate(all="ignore"):
            scale = gamma / np.sqrt(variance + follower.attributes.get_float("epsilon", 1e-5))
        return np.array([scale, beta - mean * scale]) if scale.shape == (channels,) else None
    rank, shape = len(stored(node.inputs[1]).shape), stored(others[0]).shape.numpy()
    per_channel = (1,) * (rank - len(shape)) + tuple(shape) in ((1,) * rank, (1, channels) + (1,) * (rank - 2))
    if not is_op(follower, "Add", "Mul") or not per_channel:
        return None
    values = np.broadcast_to(stored(others[0]).numpy().ravel(), channels).astype(np.float64)
    return np.array([np.ones(channels), values] if follower.op_type == "Add" else [values, np.zeros(channels)])


def _scale_weight(editor: Editor, node: ir.Node, scale: np.ndarray) -> None:
    weight = node.inputs[1]
    assert weight is not None
    tensor, shape = stored(weight), stored(weight).shape.numpy()
    if node.op_type == "ConvTranspose":
        groups = node.attributes.get_int("group", 1)
        scale = np.repeat(scale.reshape(groups, -1), shape[0] // groups, axis=0)
    elif node.op_type == "Gemm" and not node.attributes.get_int("transB", 0):
        scale = scale[None]
    scale = scale.reshape(scale.shape + (1,) * (len(shape) - scale.ndim))
    scaled = editor.constant(f"{weight.name}_folded", lazy_tensor(lambda: tensor.numpy() * scale, shape, _FLOAT))
    scaled.meta["source"] = weight.meta.get("source", weight.name)
    set_input(node, 1, scaled)


def _set_bias(editor: Editor, node: ir.Node, bias: np.ndarray) -> None:
    set_input(node, 2, editor.constant(f"{node.name}_bias", bias.astype(np.float32)))
