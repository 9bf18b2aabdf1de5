"""Reads a chain of Mul and Div as one product, in whichever order an exporter wrote its factors."""

import math
from collections.abc import Callable

import onnx_ir as ir

from calibrant.backends.onnx.edit import is_op, is_stored_float, stored

TOLERANCE = 1e-4  # exporters write a sixth as 0.16667


def factors_of(node: ir.Node, stays_whole: Callable[[ir.Value], bool], depth: int = 2) -> tuple[list[ir.Value], float]:
    """A Mul or Div as tensors times a number. Products among its operands are opened too, to this depth."""
    factors = []
    scale = 1.0
    for index, value in enumerate(node.inputs):
        assert value is not None
        number = number_in(value)
        producer = value.producer()
        if node.op_type == "Div" and index == 1:
            scale *= 1 / number if number else math.nan
        elif number is not None:
            scale *= number
        elif depth > 1 and producer is not None and is_op(producer, "Mul", "Div") and not stays_whole(value):
            inner_factors, inner_scale = factors_of(producer, stays_whole, depth - 1)
            factors += inner_factors
            scale *= inner_scale
        else:
            factors.append(value)
    return factors, scale


def tensor_plus_number(add: ir.Node | None) -> tuple[ir.Value, float] | None:
    """The two terms, if the node is such an Add."""
    if add is None or not is_op(add, "Add"):
        return None
    for tensor, constant in (add.inputs, add.inputs[::-1]):
        number = number_in(constant)
        if tensor is not None and number is not None:
            return tensor, number
    return None


def number_in(value: ir.Value | None) -> float | None:
    """The value of a float constant that holds just one."""
    if not is_stored_float(value) or stored(value).size != 1:
        return None
    return stored(value).numpy().item()


def rank_of(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)
