"""Writes an Einsum of an activation and a weight as a MatMul, between transposes and reshapes where it needs them."""

import math
from collections.abc import Collection, Sequence

import onnx_ir as ir

from calibrant.backends.onnx.rewriting import Rewriter

_Axes = list[str]  # a label for each axis: its letter, or a number for one that "..." stands for


def einsum_as_matmul(new: Rewriter, constants: Collection[ir.Value]) -> list[ir.Value] | None:
    """Rewrite an Einsum as MatMul, if each axis is summed over in both operands or goes from one to the result."""
    operands = [value for value in new.node.inputs if value is not None]
    if len(operands) != 2 or sum(value in constants for value in operands) != 1:
        return None
    labels = _labels(new.node.attributes["equation"].as_string(), operands)
    if labels is None:
        return None
    weight_index = 0 if operands[0] in constants else 1
    weight = operands[weight_index]
    activation = operands[1 - weight_index]
    weight_axes = labels[weight_index]
    activation_axes = labels[1 - weight_index]
    result_axes = labels[-1]

    summed = [axis for axis in activation_axes if axis in weight_axes]
    rows = [axis for axis in activation_axes if axis not in summed]
    columns = [axis for axis in result_axes if axis in weight_axes]
    is_product = sorted(rows + columns) == sorted(result_axes) and sorted(summed + columns) == sorted(weight_axes)
    if not summed or not is_product or weight.shape is None or not weight.shape.is_static():
        return None
    sizes = dict(zip(weight_axes, weight.shape.numpy(), strict=True))
    if any(size == 1 != sizes.get(axis, 1) for axis, size in zip(activation_axes, activation.shape or (), strict=True)):
        return None  # Einsum broadcasts such an axis, and MatMul does not

    depth = math.prod(sizes[axis] for axis in summed)
    column_sizes = [sizes[axis] for axis in columns]
    same_rows = [0] * len(rows)  # to Reshape, 0 means "as it is"
    matrix = _arranged(new, weight, weight_axes, summed + columns)
    if len(summed) != 1 or len(columns) != 1:
        matrix = new.op("Reshape", matrix, new.integers([depth, math.prod(column_sizes)]))
    vectors = _arranged(new, activation, activation_axes, rows + summed)
    if len(summed) != 1:
        vectors = new.op("Reshape", vectors, new.integers([*same_rows, depth]))
    product = new.op_with_old_name("MatMul", vectors, matrix)
    if len(columns) != 1:
        product = new.op("Reshape", product, new.integers([*same_rows, *column_sizes]))
    return [_arranged(new, product, rows + columns, result_axes)]


def product_as_matmul(new: Rewriter) -> list[ir.Value] | None:
    """For two activations, as in attention: one axis is summed over, and each operand has one of its own."""
    operands = [value for value in new.node.inputs if value is not None]
    labels = _labels(new.node.attributes["equation"].as_string(), operands) if len(operands) == 2 else None
    if labels is None:
        return None
    left_axes, right_axes, result_axes = labels
    shared = [axis for axis in left_axes if axis in right_axes]
    batch = [axis for axis in shared if axis in result_axes]
    summed = [axis for axis in shared if axis not in result_axes]
    rows = [axis for axis in left_axes if axis not in shared]
    columns = [axis for axis in right_axes if axis not in shared]
    if not len(summed) == len(rows) == len(columns) == 1 or sorted(batch + rows + columns) != sorted(result_axes):
        return None
    left, right = operands
    if left.shape is None or right.shape is None:
        return None
    if left.shape[left_axes.index(summed[0])] != right.shape[right_axes.index(summed[0])]:
        return None  # Einsum broadcasts such an axis, and MatMul does not
    left = _arranged(new, left, left_axes, batch + rows + summed)
    right = _arranged(new, right, right_axes, batch + summed + columns)
    return [_arranged(new, new.op_with_old_name("MatMul", left, right), batch + rows + columns, result_axes)]


def _labels(equation: str, operands: Sequence[ir.Value]) -> list[_Axes] | None:
    """The axes of each operand, then of the result. None if a rank is unknown, or an operand repeats a letter."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    labels = []
    most_unnamed = 0
    for term, operand in zip(left.split(","), operands, strict=True):
        if operand.shape is None:
            return None
        unnamed = len(operand.shape) - len(term.replace("...", ""))
        most_unnamed = max(most_unnamed, unnamed)
        labels.append(_expanded(term, unnamed))
    if any(len(set(axes)) < len(axes) for axes in labels):
        return None
    if not arrow:  # the result then has the letters that occur once, in alphabetical order
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    return [*labels, _expanded(right, most_unnamed)]


def _expanded(term: str, unnamed: int) -> _Axes:
    """The axes of "..." are numbered from the right, as they are broadcast."""
    before, ellipsis, after = term.partition("...")
    numbers = map(str, reversed(range(unnamed))) if ellipsis else ()
    return [*before, *numbers, *after]


def _arranged(new: Rewriter, value: ir.Value, axes: _Axes, wanted: _Axes) -> ir.Value:
    return value if axes == wanted else new.op("Transpose", value, perm=[axes.index(axis) for axis in wanted])
