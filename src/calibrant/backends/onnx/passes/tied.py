"""Finds the weights that are copies of others, so that they can be stored once."""

from itertools import product

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import DeduplicateHashedInitializersPass

from calibrant.backends.onnx.edit import all_nodes, is_op, is_stored, remove_unused, stored, stored_shape
from calibrant.backends.onnx.origins import Origin, origin_of, set_origin


def mark_tied_copies(model: ir.Model) -> None:
    """Exporters that fold constants store a tied head as a transposed copy of the table. Note that as its origin."""
    for table, head in product(_stored_inputs(model, "Gather", 0), _stored_inputs(model, "MatMul", 1)):
        if head is not table and origin_of(head) is None and _is_transpose(head, table):
            set_origin(head, Origin(str(table.name), transposed=True))


def merge_equal_weights(model: ir.Model) -> None:
    """Store once what the branches of an If each brought a copy of. Without an If, no weight is read."""
    if any(is_op(node, "If") for node in all_nodes(model)):
        DeduplicateHashedInitializersPass()(model)


def merge_transposes(model: ir.Model) -> None:
    """Make one constant of all the transposes of a table, such as the tied heads of a merged decoder."""
    firsts: dict[Origin, ir.Value] = {}
    for value in list(model.graph.initializers.values()):
        origin = origin_of(value)
        if origin and origin.transposed and not value.is_graph_output():
            first = firsts.setdefault(origin, value)
            if first is not value:
                value.replace_all_uses_with(first)
    remove_unused(model)


def _stored_inputs(model: ir.Model, kind: str, index: int) -> list[ir.Value]:
    values = dict.fromkeys(node.inputs[index] for node in all_nodes(model) if is_op(node, kind))
    return [value for value in values if value is not None and is_stored(value)]


def _is_transpose(head: ir.Value, table: ir.Value) -> bool:
    if len(stored_shape(head)) != 2 or stored_shape(head) != stored_shape(table)[::-1]:
        return False
    rows = stored(table).numpy()
    columns = stored(head).numpy().T
    return np.array_equal(rows[:1], columns[:1]) and np.array_equal(rows, columns)  # one row settles most pairs
