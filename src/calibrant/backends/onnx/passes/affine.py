"""Gives each layer one plain weight and bias: Gemm's factors, and batch norm or the like after it, are folded in.

For each output channel, scale * (W x + b) + shift = (scale * W) x + (scale * b + shift).
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import (
    Editor,
    all_nodes,
    input_at,
    is_op,
    is_stored,
    is_stored_float,
    lazy_tensor,
    only_consumer,
    set_input,
    stored,
    stored_shape,
)
from calibrant.backends.onnx.origins import note_origin
from calibrant.core.network.layers import BIAS_INDEX

_FLOAT = ir.DataType.FLOAT


class Affine(NamedTuple):
    """A factor and an offset for each output channel."""

    scale: np.ndarray
    shift: np.ndarray


def fold_affine(model: ir.Model) -> None:
    """Fold into each Conv, ConvTranspose and Gemm all that follows it and is affine for each channel."""
    editor = Editor(model)
    for node in list(all_nodes(model)):
        if not _is_layer(node):
            continue
        if node.op_type == "Gemm":
            _make_gemm_plain(editor, node)
        while found := _affine_after(node):
            _absorb(editor, node, *found)
    editor.finish()


def _is_layer(node: ir.Node) -> bool:
    has_weight = is_op(node, "Conv", "ConvTranspose", "Gemm") and is_stored_float(input_at(node, 1))
    return has_weight and not is_stored(node.inputs[0])


def _has_channels_last(node: ir.Node) -> bool:
    """Whether the weight is a matrix of (inputs, outputs)."""
    return node.op_type == "Gemm" and not node.attributes.get_int("transB", 0)


def _channels(node: ir.Node) -> int:
    shape = stored_shape(node.inputs[1])
    if node.op_type == "ConvTranspose":
        return shape[1] * node.attributes.get_int("group", 1)
    return shape[1] if _has_channels_last(node) else shape[0]


def _make_gemm_plain(editor: Editor, node: ir.Node) -> None:
    """Leave a Gemm without alpha, beta and transA, and with a bias only if that has one value for each channel."""
    alpha = node.attributes.get_float("alpha", 1.0)
    beta = node.attributes.get_float("beta", 1.0)
    if node.attributes.get_int("transA", 0):
        transposed = editor.add(node, "Transpose", node.inputs[:1], f"{node.name}_input", perm=[1, 0])
        transposed.dtype = _FLOAT
        set_input(node, 0, transposed)
    for name in ("alpha", "beta", "transA"):
        node.attributes.pop(name, None)
    channels = _channels(node)
    if alpha != 1:
        _scale_weight(editor, node, np.full(channels, alpha, np.float32))

    bias = input_at(node, BIAS_INDEX)
    if bias is None:
        return
    if not is_stored(bias) or math.prod(stored_shape(bias)[:-1]) != 1:
        _add_bias_apart(editor, node, bias, beta)
    elif beta != 1 or stored_shape(bias) != (channels,):
        _set_bias(editor, node, np.broadcast_to(stored(bias).numpy().ravel() * np.float32(beta), channels))


def _add_bias_apart(editor: Editor, node: ir.Node, bias: ir.Value, beta: float) -> None:
    node.resize_inputs(BIAS_INDEX)
    if beta != 1:
        factor = editor.constant(f"{node.name}_beta", np.float32(beta))
        bias = editor.add(node, "Mul", [bias, factor], f"{node.name}_bias")
        bias.dtype = _FLOAT
    product = node.outputs[0]
    editor.take_over(product, editor.add(node, "Add", [product, bias], f"{node.name}_sum"), "_product")


def _affine_after(node: ir.Node) -> tuple[ir.Node, Affine] | None:
    """The layer's only consumer and what it applies, if the layer can absorb it."""
    bias = input_at(node, BIAS_INDEX)
    consumer = only_consumer(node.outputs[0])
    if consumer is None or not (bias is None or is_stored_float(bias)):
        return None
    constants = [value for value in consumer.inputs if value is not node.outputs[0]]
    if not constants or not all(map(is_stored_float, constants)):
        return None
    affine = None
    if is_op(consumer, "BatchNormalization") and consumer.inputs[0] is node.outputs[0]:
        affine = affine_of_batch_norm(consumer, _channels(node))
    elif is_op(consumer, "Add", "Mul"):
        affine = _of_arithmetic(node, consumer, constants[0])
    return (consumer, affine) if affine and np.isfinite(affine).all() else None


def affine_of_batch_norm(norm: ir.Node, channels: int) -> Affine | None:
    """What a BatchNormalization with stored parameters applies, unless it is in training."""
    if len(norm.outputs) > 1 or norm.attributes.get_int("training_mode"):
        return None
    gamma, beta, mean, variance = (stored(value).numpy().astype(np.float64) for value in norm.inputs[1:])
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
        return Affine(scale, beta - mean * scale) if scale.shape == (channels,) else None


def _of_arithmetic(node: ir.Node, consumer: ir.Node, constant: ir.Value | None) -> Affine | None:
    channels = _channels(node)
    rank = len(stored_shape(node.inputs[1]))  # the output has the weight's rank
    shape = stored_shape(constant)
    broadcast_shape = (1,) * (rank - len(shape)) + shape
    scalar = (1,) * rank
    per_channel = (1, channels) + (1,) * (rank - 2)
    if broadcast_shape not in (scalar, per_channel):
        return None
    values = np.broadcast_to(stored(constant).numpy().ravel(), channels).astype(np.float64)
    if consumer.op_type == "Add":
        return Affine(np.ones(channels), values)
    return Affine(values, np.zeros(channels))


def _absorb(editor: Editor, node: ir.Node, consumer: ir.Node, affine: Affine) -> None:
    if (affine.scale != 1).any():
        _scale_weight(editor, node, affine.scale.astype(np.float32))
    bias = input_at(node, BIAS_INDEX)
    scaled_bias = 0 if bias is None else stored(bias).numpy() * affine.scale
    _set_bias(editor, node, affine.shift + scaled_bias)
    editor.take_over(consumer.outputs[0], node.outputs[0], "_folded")
    assert consumer.graph is not None
    consumer.graph.remove(consumer, safe=True)


def _scale_weight(editor: Editor, node: ir.Node, scale: np.ndarray) -> None:
    weight = node.inputs[1]
    assert weight is not None
    tensor = stored(weight)
    shape = stored_shape(weight)
    if node.op_type == "ConvTranspose":  # its weight is (inputs, outputs of one group, ...)
        groups = node.attributes.get_int("group", 1)
        scale = np.repeat(scale.reshape(groups, -1), shape[0] // groups, axis=0)
    elif _has_channels_last(node):
        scale = scale[None]
    scale = scale.reshape(scale.shape + (1,) * (len(shape) - scale.ndim))
    scaled = editor.constant(f"{weight.name}_folded", lazy_tensor(lambda: tensor.numpy() * scale, shape, _FLOAT))
    note_origin(scaled, weight)
    set_input(node, 1, scaled)


def _set_bias(editor: Editor, node: ir.Node, bias: np.ndarray) -> None:
    set_input(node, BIAS_INDEX, editor.constant(f"{node.name}_bias", bias.astype(np.float32)))
