"""Finds HardSigmoid and HardSwish where an exporter spelt them out, and writes them in the form that runtimes fuse.

    Clip(x + 3, 0, 6) / 6       becomes   HardSigmoid(x)
    x * Clip(x + 3, 0, 6) / 6   becomes   x * HardSigmoid(x)

The factors may come in any order, and the division may be a multiplication. Other numbers than 3 and 6 are followed.
"""

import math
from typing import NamedTuple

import onnx_ir as ir

from calibrant.backends.onnx.edit import input_at, is_op, producer_of
from calibrant.backends.onnx.passes.products import TOLERANCE, factors_of, number_in, rank_of, tensor_plus_number
from calibrant.backends.onnx.rewriting import Rewriter, rewrite


class _Ramp(NamedTuple):
    """Clip(x + offset, 0, height)"""

    x: ir.Value
    offset: float
    height: float


def fuse_hard_swish(model: ir.Model) -> None:
    """Constants must have been folded."""
    rewrite(model, {"Mul": _as_hard_sigmoid, "Div": _as_hard_sigmoid}, only_if=lambda node: _match(node) is not None)


def _as_hard_sigmoid(new: Rewriter) -> list[ir.Value] | None:
    match = _match(new.node)
    if match is None:  # it was the outer part of a gate that has just been replaced
        return None
    ramp, is_swish = match
    if rank_of(ramp.x) != rank_of(new.node.outputs[0]):  # a constant of one value can still add axes
        return None
    gate = new.op("HardSigmoid", ramp.x, alpha=1 / ramp.height, beta=ramp.offset / ramp.height)
    gate.dtype = ir.DataType.FLOAT
    gate.shape = ramp.x.shape
    return [new.op_with_old_name("Mul", ramp.x, gate) if is_swish else gate]


def _match(node: ir.Node) -> tuple[_Ramp, bool] | None:
    """The ramp that a product scales to a height of one, and whether it also multiplies by the ramp's input."""
    factors, scale = factors_of(node, stays_whole=_feeds_add)
    for index, factor in enumerate(factors):
        ramp = _ramp(factor.producer())
        others = factors[:index] + factors[index + 1 :]
        if ramp and math.isclose(scale * ramp.height, 1, rel_tol=TOLERANCE) and others in ([], [ramp.x]):
            return ramp, bool(others)
    return None


def _feeds_add(value: ir.Value) -> bool:
    """Then it may be the x of a ramp, which must stay whole even if it is a product itself."""
    return any(is_op(consumer, "Add") for consumer in value.consumers())


def _ramp(clip: ir.Node | None) -> _Ramp | None:
    if clip is None or not is_op(clip, "Clip") or number_in(input_at(clip, 1)) != 0:
        return None
    height = number_in(input_at(clip, 2))
    terms = tensor_plus_number(producer_of(clip, 0))
    if height is None or height <= 0 or terms is None:
        return None
    return _Ramp(*terms, height)
