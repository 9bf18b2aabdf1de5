"""Finds GELU where an exporter spelt it out, as all did before opset 20.

    x * (1 + Erf(x / sqrt(2))) / 2   becomes   Gelu(x)

The factors may come in any order, and a division may be a multiplication.
"""

import math

import onnx_ir as ir

from calibrant.backends.onnx.edit import all_nodes, is_op, producer_of
from calibrant.backends.onnx.normalize import at_opset
from calibrant.backends.onnx.passes.products import TOLERANCE, factors_of, rank_of, tensor_plus_number
from calibrant.backends.onnx.rewriting import Rewriter, rewrite

_OPSET_WITH_GELU = 20


def fuse_gelu(model: ir.Model) -> ir.Model:
    """Constants must have been folded. The opset is raised only if there is a GELU."""
    if any(is_op(node, "Mul", "Div") and _gelu_input(node) for node in all_nodes(model)):
        model = at_opset(model, _OPSET_WITH_GELU)
        rewrite(model, {"Mul": _as_gelu, "Div": _as_gelu})
    return model


def _as_gelu(new: Rewriter) -> list[ir.Value] | None:
    x = _gelu_input(new.node)
    return None if x is None else [new.op_with_old_name("Gelu", x)]


def _gelu_input(product: ir.Node) -> ir.Value | None:
    factors, scale = factors_of(product, stays_whole=_leads_to_erf)
    if len(factors) != 2 or not math.isclose(scale, 0.5, rel_tol=TOLERANCE):
        return None
    for x, gate in (factors, factors[::-1]):
        # A constant of one value can still add axes.
        if _gated_input(gate) is x and rank_of(x) == rank_of(product.outputs[0]):
            return x
    return None


def _gated_input(gate: ir.Value) -> ir.Value | None:
    """The x of 1 + Erf(x / sqrt(2))."""
    terms = tensor_plus_number(gate.producer())
    erf = terms[0].producer() if terms and terms[1] == 1 else None
    scaling = producer_of(erf, 0) if erf and is_op(erf, "Erf") else None
    if scaling is None or not is_op(scaling, "Mul", "Div"):
        return None
    factors, scale = factors_of(scaling, stays_whole=_leads_to_erf)
    return factors[0] if len(factors) == 1 and math.isclose(scale, math.sqrt(0.5), rel_tol=TOLERANCE) else None


def _leads_to_erf(value: ir.Value) -> bool:
    """Then it may be the x, which must stay whole even if it is a product itself."""
    return any(is_op(later, "Erf") for consumer in value.consumers() for later in consumer.successors())
