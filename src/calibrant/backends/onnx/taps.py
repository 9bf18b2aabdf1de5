"""Carries tensors out of If, Loop and Scan, as all their values in a row and the shape of each call."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_TYPES = (TensorProto.FLOAT, TensorProto.INT64)


class Tap(NamedTuple):
    """Where a tensor can be fetched in the main graph. `shapes` is empty for one that lies there anyway."""

    tensor: str
    values: str
    shapes: str = ""

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.values, self.shapes) if self.shapes else (self.values,)

    def calls(self, fetched: dict[str, np.ndarray]) -> list[np.ndarray]:
        if not self.shapes:
            return [fetched[self.values]]
        values, sizes, calls = fetched[self.values], fetched[self.shapes].tolist(), []
        at = 0
        while at < len(sizes):  # each call's rank, then its sizes
            shape = sizes[at + 1 : at + 1 + sizes[at]]
            calls.append(values[: math.prod(shape)].reshape(shape))
            values, at = values[math.prod(shape) :], at + 1 + sizes[at]
        return calls


def add_taps(graph: onnx.GraphProto, wanted: Collection[str]) -> list[Tap]:
    inner = _from_subgraphs(graph, wanted)
    for tap in inner:
        graph.value_info.extend(_info(name, kind) for name, kind in zip(tap.outputs, _TYPES, strict=True))
    return [Tap(name, name) for name in _own(graph, wanted)] + inner


def _own(graph: onnx.GraphProto, wanted: Collection[str]) -> list[str]:
    names = [value.name for value in graph.input] + [name for node in graph.node for name in node.output]
    return [name for name in names if name in wanted]


def _from_subgraphs(graph: onnx.GraphProto, wanted: Collection[str]) -> list[Tap]:
    taps, nodes = [], []
    for node in graph.node:
        before: list[onnx.NodeProto] = []
        after: list[onnx.NodeProto] = []
        bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        for body in bodies if node.op_type in ("If", "Loop", "Scan") else ():
            # Scan needs the same size on every turn, which what is nested in it may not have.
            nested = [] if node.op_type == "Scan" else _from_subgraphs(body, wanted)
            for tap in [_flatten(body, name) for name in _own(body, wanted)] + nested:
                for name, kind in zip(tap.outputs, _TYPES, strict=True):
                    if node.op_type == "If":
                        _out_of_if(node, body, bodies, name, kind)
                    else:
                        (_out_of_loop if node.op_type == "Loop" else _out_of_scan)(
                            node, body, name, kind, before, after
                        )
                taps.append(Tap(tap.tensor, f"{tap.values}^", f"{tap.shapes}^"))
        nodes += [*before, node, *after]
    if taps:
        copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
        del graph.node[:]
        graph.node.extend(copies)
    return taps


def _flatten(body: onnx.GraphProto, name: str) -> Tap:
    tap = Tap(name, f"{name}^values", f"{name}^shapes")
    body.node.extend(
        [
            *_raveled(name, tap.values),
            helper.make_node("Shape", [name], [f"{name}^sizes"]),
            helper.make_node("Shape", [f"{name}^sizes"], [f"{name}^rank"]),
            helper.make_node("Concat", [f"{name}^rank", f"{name}^sizes"], [tap.shapes], axis=0),
        ]
    )
    return tap


def _out_of_if(
    node: onnx.NodeProto, body: onnx.GraphProto, bodies: list[onnx.GraphProto], name: str, kind: int
) -> None:
    body.output.append(_info(name, kind))
    for other in bodies:
        if other is not body:
            other.node.append(_empty(f"{name}^none", kind))
            other.output.append(_info(f"{name}^none", kind))
    node.output.append(f"{name}^")


def _out_of_loop(
    node: onnx.NodeProto,
    body: onnx.GraphProto,
    name: str,
    kind: int,
    before: list[onnx.NodeProto],
    after: list[onnx.NodeProto],
) -> None:
    start, carried, longer, whole = (f"{name}^{part}" for part in ("start", "carried", "longer", "whole"))
    before += [_empty(f"{name}^none", kind), helper.make_node("SequenceConstruct", [f"{name}^none"], [start])]
    node.input.extend([""] * (2 - len(node.input)))
    states = len(node.input) - 2
    node.input.append(start)
    node.output.extend([""] * (states - len(node.output)))
    node.output.insert(states, whole)
    body.input.append(helper.make_tensor_sequence_value_info(carried, kind, None))
    body.node.append(helper.make_node("SequenceInsert", [carried, name], [longer]))
    body.output.insert(states + 1, helper.make_tensor_sequence_value_info(longer, kind, None))
    after.append(helper.make_node("ConcatFromSequence", [whole], [f"{name}^"], axis=0))


def _out_of_scan(
    node: onnx.NodeProto,
    body: onnx.GraphProto,
    name: str,
    kind: int,
    before: list[onnx.NodeProto],
    after: list[onnx.NodeProto],
) -> None:
    body.output.append(_info(name, kind))
    node.output.append(f"{name}^stack")
    for attribute in node.attribute:
        if attribute.name in ("scan_output_axes", "scan_output_directions"):
            attribute.ints.append(0)
    after += _raveled(f"{name}^stack", f"{name}^")


def _raveled(name: str, result: str) -> list[onnx.NodeProto]:
    shape = helper.make_node(
        "Constant", [], [f"{result}^flat"], value=numpy_helper.from_array(np.array([-1], np.int64))
    )
    return [shape, helper.make_node("Reshape", [name, f"{result}^flat"], [result])]


def _empty(name: str, kind: int) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=helper.make_tensor(name, kind, [0], []))


def _info(name: str, kind: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, [None])
