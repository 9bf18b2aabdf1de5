"""Takes apart the layers that ONNX Runtime's optimizer fused, so that they can be quantized like any other."""

from collections.abc import Mapping

import onnx
import onnx_ir as ir

from calibrant.backends.onnx.edit import input_at
from calibrant.backends.onnx.rewriting import Rewriter, Rule

_CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
_GEMM_ATTRIBUTES = ("alpha", "beta", "transA", "transB")
_ACTIVATION_PARAMETERS = ("alpha", "beta", "gamma")


def _fused_conv(new: Rewriter) -> list[ir.Value] | None:
    """activation(Conv(X, W, B) + Z)"""
    node = new.node
    activation = node.attributes.get_string("activation")
    parameters = node.attributes.get_floats("activation_params", ())
    if not _is_standard(activation):
        return None
    result = new.op_with_old_name("Conv", *node.inputs[:3], **new.attributes(*_CONV_ATTRIBUTES))
    if (residual := input_at(node, 3)) is not None:
        result = new.op("Add", result, residual)
    if activation == "Clip":
        return [new.op("Clip", result, *(new.like(bound, node.inputs[1]) for bound in parameters))]
    return [_activated(new, result, activation, dict(zip(_ACTIVATION_PARAMETERS, parameters, strict=False)))]


def _fused_gemm(new: Rewriter) -> list[ir.Value] | None:
    """activation(Gemm(A, B, C))"""
    attributes = new.node.attributes
    activation = attributes.get_string("activation")
    if not _is_standard(activation):
        return None
    result = new.op_with_old_name("Gemm", *new.node.inputs, **new.attributes(*_GEMM_ATTRIBUTES))
    parameters = {name: attributes.get_float(f"activation_{name}") for name in _ACTIVATION_PARAMETERS}
    return [_activated(new, result, activation, parameters)]


def _is_standard(activation: str | None) -> bool:
    return not activation or onnx.defs.has(activation)


def _activated(new: Rewriter, value: ir.Value, kind: str | None, parameters: Mapping[str, float | None]) -> ir.Value:
    if not kind:
        return value
    known = onnx.defs.get_schema(kind).attributes
    return new.op(kind, value, **{name: parameter for name, parameter in parameters.items() if name in known})


def _fused_matmul(new: Rewriter) -> list[ir.Value] | None:
    """alpha * MatMul(A, B), where each factor may first be transposed."""
    first = _factor(new, 0, "A")
    second = _factor(new, 1, "B")
    if first is None or second is None:
        return None
    alpha = new.node.attributes.get_float("alpha", 1.0)
    if alpha != 1:  # the second factor is usually the weight, which then absorbs it
        second = new.op("Mul", second, new.like(alpha, new.node.inputs[1]))
    return [new.op_with_old_name("MatMul", first, second)]


def _factor(new: Rewriter, index: int, letter: str) -> ir.Value | None:
    """A factor as it is multiplied, or None if it must be transposed and its rank is unknown."""
    value = new.node.inputs[index]
    moves_batch = new.node.attributes.get_int(f"transBatch{letter}", 0)
    swaps_matrix = new.node.attributes.get_int(f"trans{letter}", 0)
    if not (moves_batch or swaps_matrix):
        return value
    if value is None or value.shape is None:
        return None
    order = list(range(len(value.shape)))
    if moves_batch:
        order = [*order[1:-1], order[0], order[-1]]
    if swaps_matrix:
        order[-2:] = reversed(order[-2:])
    return new.op("Transpose", value, perm=order)


RULES: Mapping[str, Rule] = {
    "com.microsoft.FusedConv": _fused_conv,
    "com.microsoft.FusedGemm": _fused_gemm,
    "com.microsoft.FusedMatMul": _fused_matmul,
    "com.microsoft.TransposeMatMul": _fused_matmul,  # its former name
}
