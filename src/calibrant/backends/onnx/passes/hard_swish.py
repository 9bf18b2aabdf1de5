"""Finds HardSigmoid and HardSwish where an exporter spelt them out, and writes them in the form that runtimes fuse.

    Clip(x + 3, 0, 6) / 6       becomes   HardSigmoid(x)
    x * Clip(x + 3, 0, 6) / 6   becomes   x * HardSigmoid(x)

The factors may come in any order, and the division may be a multiplication. Other numbers than 3 and 6 are followed.
"""

import math
from typing import NamedTuple

import onnx_ir as ir

from calibrant.backends.onnx.edit import input_at, is_op, is_stored_float, producer_of, stored
from calibrant.backends.onnx.rewriting import Rewriter, rewrite

_TOLERANCE = 1e-4  # exporters write a sixth as 0.16667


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
    if _rank(ramp.x) != _rank(new.node.outputs[0]):  # a constant of one value can still add axes
        return None
    gate = new.op("HardSigmoid", ramp.x, alpha=1 / ramp.height, beta=ramp.offset / ramp.height)
    gate.dtype = ir.DataType.FLOAT
    gate.shape = ramp.x.shape
    return [new.heir("Mul", ramp.x, gate) if is_swish else gate]


def _match(node: ir.Node) -> tuple[_Ramp, bool] | None:
    """The ramp that a product scales to a height of one, and whether it also multiplies by the ramp's input."""
    factors, scale = _factors(node)
    for index, factor in enumerate(factors):
        ramp = _ramp(factor.producer())
        others = factors[:index] + factors[index + 1 :]
        if ramp and math.isclose(scale * ramp.height, 1, rel_tol=_TOLERANCE) and others in ([], [ramp.x]):
            return ramp, bool(others)
    return None


def _factors(node: ir.Node, depth: int = 2) -> tuple[list[ir.Value], float]:
    """A Mul or Div as tensors times a number. Products among its operands are opened too, to this depth."""
    factors = []
    scale = 1.0
    for index, value in enumerate(node.inputs):
        assert value is not None
        number = _number(value)
        producer = value.producer()
        if node.op_type == "Div" and index == 1:
            scale *= 1 / number if number else math.nan
        elif number is not None:
            scale *= number
        elif depth > 1 and producer is not None and is_op(producer, "Mul", "Div") and not _feeds_add(value):
            inner_factors, inner_scale = _factors(producer, depth - 1)
            factors += inner_factors
            scale *= inner_scale
        else:
            factors.append(value)
    return factors, scale


def _feeds_add(value: ir.Value) -> bool:
    """Then it may be the x of a ramp, which must stay whole even if it is a product itself."""
    return any(is_op(consumer, "Add") for consumer in value.consumers())


def _ramp(clip: ir.Node | None) -> _Ramp | None:
    if clip is None or not is_op(clip, "Clip") or _number(input_at(clip, 1)) != 0:
        return None
    height = _number(input_at(clip, 2))
    add = producer_of(clip, 0)
    if height is None or height <= 0 or add is None or not is_op(add, "Add"):
        return None
    for x, constant in (add.inputs, add.inputs[::-1]):
        offset = _number(constant)
        if x is not None and offset is not None:
            return _Ramp(x, offset, height)
    return None


def _number(value: ir.Value | None) -> float | None:
    """The value of a float constant that holds just one."""
    if not is_stored_float(value) or stored(value).size != 1:
        return None
    return stored(value).numpy().item()


def _rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)
