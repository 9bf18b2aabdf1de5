"""Replaces the operators that Qualcomm's HTP lacks or gets wrong by others that compute the same.

Each rule was found on the HTP's simulator, with onnxruntime-qnn 2.7. Shapes must be known.
"""

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import fixed_shape, input_at, is_stored_float, stored, stored_shape
from calibrant.backends.onnx.passes.affine import affine_of_batch_norm
from calibrant.backends.onnx.passes.einsum import product_as_matmul
from calibrant.backends.onnx.passes.products import number_in, rank_of
from calibrant.backends.onnx.rewriting import Rewriter, rewrite

_LAST = np.iinfo(np.int64).max


def rewrite_for_htp(model: ir.Model) -> ir.Model:
    rules = {
        "BatchNormalization": _batch_norm,
        "Celu": _celu,
        "Clip": _clip,
        "Einsum": product_as_matmul,
        "LayerNormalization": _layer_norm,
        "LRN": _local_response_norm,
        "Softsign": _softsign,
        "SpaceToDepth": _space_to_depth,
        "Sum": _sum,
    }
    rewrite(model, rules, only_if=lambda node: node.outputs[0].dtype == ir.DataType.FLOAT)
    rewrite(model, {"GatherND": _gather_booleans}, only_if=lambda node: node.outputs[0].dtype == ir.DataType.BOOL)
    return model


def _operand(new: Rewriter) -> ir.Value:
    x = new.node.inputs[0]
    assert x is not None
    return x


def _batch_norm(new: Rewriter) -> list[ir.Value] | None:
    """With 16 bits it goes to the CPU. As a depthwise Conv it is rounded once, and its factors are kept exactly."""
    x = _operand(new)
    rank = rank_of(x)
    if rank is None or not all(map(is_stored_float, new.node.inputs[1:])):
        return None
    channels = stored(new.node.inputs[1]).size
    affine = affine_of_batch_norm(new.node, channels)
    if affine is None:
        return None
    spatial = (1,) * (rank - 2)
    if rank in (3, 4):
        weight = new.constant(affine.scale.reshape(channels, 1, *spatial))
        return [new.op_with_old_name("Conv", x, weight, new.constant(affine.shift), group=channels)]
    scaled = new.op_with_old_name("Mul", x, new.constant(affine.scale.reshape(channels, *spatial)))
    return [new.op("Add", scaled, new.constant(affine.shift.reshape(channels, *spatial)))]


def _celu(new: Rewriter) -> list[ir.Value]:
    """alpha * Elu(x / alpha)"""
    alpha = new.node.attributes.get_float("alpha", 1.0)
    if alpha == 1:
        return [new.op_with_old_name("Elu", _operand(new))]
    narrowed = new.op("Mul", _operand(new), new.constant(1 / alpha))
    return [new.op("Mul", new.op_with_old_name("Elu", narrowed), new.constant(alpha))]


def _clip(new: Rewriter) -> list[ir.Value] | None:
    """After a Conv the HTP drops a Clip, and leaves its work to the grid. Only one from zero has a grid to match."""
    low = input_at(new.node, 1)
    high = input_at(new.node, 2)
    if number_in(low) == 0 or (low is None and high is None):
        return None
    if high is None:
        return [new.op_with_old_name("Max", _operand(new), low)]
    raised = _operand(new) if low is None else new.op("Max", _operand(new), low)
    return [new.op_with_old_name("Min", raised, high)]


def _gather_booleans(new: Rewriter) -> list[ir.Value] | None:
    """Transformers builds attention masks so. Booleans go to the CPU, and integers do not.

    The indices become a plain list, since with their five axes the model does not load.
    """
    indices = input_at(new.node, 1)
    indices_shape = fixed_shape(indices)
    output_shape = fixed_shape(new.node.outputs[0])
    batch_axes = new.node.attributes.get_int("batch_dims", 0)
    if indices_shape is None or output_shape is None or batch_axes:
        return None
    numbers = new.op("Cast", _operand(new), to=ir.DataType.INT32)
    listed = new.op("Reshape", indices, new.integers([-1, indices_shape[-1]]))
    gathered = new.op("Reshape", new.op_with_old_name("GatherND", numbers, listed), new.integers(output_shape))
    return [new.op("Cast", gathered, to=ir.DataType.BOOL)]


def _layer_norm(new: Rewriter) -> list[ir.Value] | None:
    """With 16 bits, one without a bias goes to the CPU."""
    scale = input_at(new.node, 1)
    if input_at(new.node, 2) is not None or not is_stored_float(scale) or len(new.node.outputs) > 1:
        return None
    zeros = new.constant(np.zeros(stored_shape(scale)))
    return [
        new.op_with_old_name("LayerNormalization", _operand(new), scale, zeros, **new.attributes("axis", "epsilon"))
    ]


def _local_response_norm(new: Rewriter) -> list[ir.Value] | None:
    """With 16 bits the model does not load. The sum over neighbouring channels is a Conv with a banded weight."""
    x = _operand(new)
    channels = x.shape[1] if x.shape is not None and len(x.shape) == 4 else None
    if not isinstance(channels, int):
        return None
    attributes = new.node.attributes
    size = attributes["size"].as_int()
    offsets = np.arange(channels) - np.arange(channels)[:, None]
    band = (offsets >= -((size - 1) // 2)) & (offsets <= size // 2)
    weight = new.constant(band[:, :, None, None] * attributes.get_float("alpha", 1e-4) / size)
    bias = new.constant(np.full(channels, attributes.get_float("bias", 1.0)))
    energy = new.op_with_old_name("Conv", new.op("Mul", x, x), weight, bias)
    return [new.op("Div", x, new.op("Pow", energy, new.constant(attributes.get_float("beta", 0.75))))]


def _softsign(new: Rewriter) -> list[ir.Value]:
    """x / (1 + |x|)"""
    x = _operand(new)
    return [new.op_with_old_name("Div", x, new.op("Add", new.op("Abs", x), new.constant(1)))]


def _space_to_depth(new: Rewriter) -> list[ir.Value]:
    """The HTP gives the channels in another order than ONNX's."""
    block = new.node.attributes["blocksize"].as_int()
    ends = new.integers([_LAST, _LAST])
    axes = new.integers([2, 3])
    steps = new.integers([block, block])
    corners = [new.integers(corner) for corner in np.ndindex(block, block)]
    parts = [new.op("Slice", _operand(new), corner, ends, axes, steps) for corner in corners]
    return [new.op_with_old_name("Concat", *parts, axis=1)]


def _sum(new: Rewriter) -> list[ir.Value] | None:
    """One of a single tensor goes to the CPU."""
    return [new.op_with_old_name("Identity", _operand(new))] if len(new.node.inputs) == 1 else None
