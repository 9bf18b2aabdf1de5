"""Carries float tensors out of If, Loop and Scan, where a runtime cannot fetch them.

Such a tensor is computed any number of times in one run, and its shape may differ each time. So it leaves as two
vectors: the values of all calls in a row, and for each call its rank followed by its sizes.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import Editor, is_op, replace_output, subgraphs
from calibrant.core.network.operators import CONTROL_FLOW

_LOOP_CONTROL_INPUTS = 2  # the trip count and the condition, which come before the loop's states


class Tap(NamedTuple):
    """The names under which a tensor can be fetched. `shapes` is empty for one that needs no carrying."""

    tensor: str
    values: str
    shapes: str = ""

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.values, self.shapes) if self.shapes else (self.values,)

    def calls(self, fetched: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """The tensor, each time that it was computed."""
        values = fetched[self.values]
        if not self.shapes:
            return [values]
        sizes = iter(fetched[self.shapes].tolist())
        calls = []
        for rank in sizes:
            shape = [next(sizes) for _ in range(rank)]
            count = math.prod(shape)
            calls.append(values[:count].reshape(shape))
            values = values[count:]
        return calls


class _Vectors(NamedTuple):
    """A tensor on its way out."""

    tensor: str
    values: ir.Value
    shapes: ir.Value


def add_taps(model: ir.Model, wanted: Collection[str]) -> list[Tap]:
    """Make the wanted tensors fetchable in the main graph."""
    editor = Editor(model)
    taps = [Tap(str(value.name), str(value.name)) for value in _wanted_in(model.graph, wanted)]
    for node in list(model.graph):
        taps += tap_subgraphs(editor, node, wanted)
    return taps


def tap_subgraphs(editor: Editor, node: ir.Node, wanted: Collection[str]) -> list[Tap]:
    """Make the wanted tensors inside one node fetchable just after it."""
    carried = _carry_out(editor, node, wanted)
    return [Tap(vectors.tensor, str(vectors.values.name), str(vectors.shapes.name)) for vectors in carried]


def _wanted_in(graph: ir.Graph, wanted: Collection[str]) -> list[ir.Value]:
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    return [value for value in values if value.name in wanted]


def _carry_out(editor: Editor, node: ir.Node, wanted: Collection[str]) -> list[_Vectors]:
    if not is_op(node, *CONTROL_FLOW):
        return []
    carry = {"If": _out_of_if, "Loop": _out_of_loop, "Scan": _out_of_scan}[node.op_type]
    carried = []
    for body in subgraphs(node):
        inside = [_as_vectors(editor, body, value) for value in _wanted_in(body, wanted)]
        if node.op_type != "Scan":  # it needs the same size on every turn, which nested control flow may not give
            for nested in list(body):
                inside += _carry_out(editor, nested, wanted)
        for tensor, values, shapes in inside:
            carried.append(_Vectors(tensor, carry(editor, node, body, values), carry(editor, node, body, shapes)))
    return carried


def _as_vectors(editor: Editor, body: ir.Graph, value: ir.Value) -> _Vectors:
    name = str(value.name)
    values = editor.add(body, "Reshape", [value, editor.integers(f"{name}^flat", [-1])], f"{name}^values")
    sizes = editor.add(body, "Shape", [value], f"{name}^sizes")
    rank = editor.add(body, "Shape", [sizes], f"{name}^rank")
    shapes = editor.add(body, "Concat", [rank, sizes], f"{name}^shapes", axis=0)
    values.dtype = ir.DataType.FLOAT
    shapes.dtype = ir.DataType.INT64
    return _Vectors(name, values, shapes)


def _out_of_if(editor: Editor, node: ir.Node, body: ir.Graph, vector: ir.Value) -> ir.Value:
    """The other branch returns an empty vector in its place."""
    for branch in subgraphs(node):
        if branch is body:
            branch.outputs.append(vector)
        else:
            nothing = editor.add(branch, "Identity", [_empty_like(editor, vector)], f"{vector.name}^none")
            nothing.type = vector.type
            branch.outputs.append(nothing)
    return _insert_output(node, len(node.outputs), editor.fresh(f"{vector.name}^"), vector.type)


def _out_of_loop(editor: Editor, node: ir.Node, body: ir.Graph, vector: ir.Value) -> ir.Value:
    """A new state of the loop collects the vectors of all turns in a sequence."""
    name = vector.name
    assert vector.type is not None
    sequence_type = ir.SequenceType(vector.type)
    start = editor.add(node, "SequenceConstruct", [_empty_like(editor, vector)], f"{name}^start")
    so_far = ir.Value(name=editor.fresh(f"{name}^so_far"), type=sequence_type)
    longer = editor.add(body, "SequenceInsert", [so_far, vector], f"{name}^longer")
    start.type = longer.type = sequence_type

    states = max(len(node.inputs) - _LOOP_CONTROL_INPUTS, 0)
    node.resize_inputs(_LOOP_CONTROL_INPUTS + states + 1)
    node.replace_input_with(_LOOP_CONTROL_INPUTS + states, start)
    body.inputs.append(so_far)
    body.outputs.insert(1 + states, longer)  # after the condition and the states, before the scan outputs
    whole = _insert_output(node, states, editor.fresh(f"{name}^whole"), sequence_type)
    return _vector_after(editor, node, "ConcatFromSequence", [whole], vector, axis=0)


def _out_of_scan(editor: Editor, node: ir.Node, body: ir.Graph, vector: ir.Value) -> ir.Value:
    """A new scan output stacks the vectors of all turns."""
    body.outputs.append(vector)
    stack = _insert_output(node, len(node.outputs), editor.fresh(f"{vector.name}^stack"), vector.type)
    for name in ("scan_output_axes", "scan_output_directions"):
        if name in node.attributes:
            node.attributes[name] = ir.AttrInt64s(name, [*node.attributes[name].as_ints(), 0])
    return _vector_after(editor, node, "Reshape", [stack, editor.integers(f"{vector.name}^flat", [-1])], vector)


def _empty_like(editor: Editor, vector: ir.Value) -> ir.Value:
    assert vector.dtype is not None
    return editor.constant(f"{vector.name}^empty", np.zeros(0, vector.dtype.numpy()))


def _vector_after(
    editor: Editor, node: ir.Node, kind: str, inputs: list[ir.Value], like: ir.Value, **attributes: int
) -> ir.Value:
    vector = ir.Value(name=editor.fresh(f"{like.name}^"), type=like.type)
    node.append(ir.node(kind, inputs, attributes, outputs=[vector], name=editor.fresh(f"{vector.name}_{kind}")))
    return vector


def _insert_output(node: ir.Node, position: int, name: str, kind: ir.TypeProtocol | None) -> ir.Value:
    """A node can only grow at the end, so the outputs from this position on each hand their role to the next."""
    known = len(node.outputs)
    node.resize_outputs(max(known, position) + 1)
    for left_out in node.outputs[known:position]:
        left_out.name = ""
    for old, new in reversed(list(zip(node.outputs[position:-1], node.outputs[position + 1 :], strict=True))):
        new.name = old.name
        new.type = old.type
        new.shape = old.shape
        for consumer, index in old.uses():
            consumer.replace_input_with(index, new)
        replace_output(old, new)
    inserted = node.outputs[position]
    inserted.name = name
    inserted.type = kind
    inserted.shape = None
    return inserted
