"""Turns the operators that hide a weight into Conv, Gemm, MatMul and Gather, whose weights are quantized."""

from functools import partial

import onnx_ir as ir

from calibrant.backends.onnx.passes import bert, fused
from calibrant.backends.onnx.passes.constants import constant_values
from calibrant.backends.onnx.passes.einsum import einsum_as_matmul
from calibrant.backends.onnx.rewriting import Rule, rewrite


def expose_weights(model: ir.Model) -> bool:
    """Tell whether any operator was replaced. The new tensors have no types yet, and their constants are not folded."""
    constants = constant_values(model)
    rules: dict[str, Rule] = {**fused.RULES, **bert.RULES, "Einsum": partial(einsum_as_matmul, constants=constants)}
    return rewrite(model, rules, only_if=lambda node: any(value in constants for value in node.inputs))
