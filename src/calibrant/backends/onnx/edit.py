"""Small tools for changing a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

LARGE = 1024  # bytes; shape inference may need the values of smaller constants
_AXES_AS_INPUT = 18  # the opset


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Those of this graph alone, not of its subgraphs."""
    yield from dict.fromkeys(
        [*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)]
    )


def is_op(node: ir.Node | None, *kinds: str) -> bool:
    return node is not None and node.domain in ("", "ai.onnx") and node.op_type in kinds


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def producer_of(node: ir.Node, index: int) -> ir.Node | None:
    value = input_at(node, index)
    return None if value is None else value.producer()


def set_input(node: ir.Node, index: int, value: ir.Value) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def is_stored(value: ir.Value | None) -> bool:
    return value is not None and value.is_initializer() and value.const_value is not None


def stored(value: ir.Value | None) -> ir.TensorProtocol:
    assert value is not None and value.const_value is not None
    return value.const_value


def lazy_tensor(
    read: Callable[[], Any], shape: Sequence[int], dtype: ir.DataType, name: str | None = None
) -> ir.LazyTensor:
    """A tensor that takes no memory until it is read, and none afterwards."""

    def tensor() -> ir.TensorProtocol:
        values = read()
        return ir.Tensor(np.asarray(values), dtype) if isinstance(values, np.ndarray | np.generic) else values

    return ir.LazyTensor(tensor, dtype, ir.Shape(shape), name=name)


class Editor:
    """Adds nodes and constants under names that nothing else has. `finish` puts the nodes in order."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.values = {value.name: value for graph in model.graphs() for value in all_values(graph)}
        self.nodes = {node.name: node for node in all_nodes(model)}
        self._taken = {*self.values, *self.nodes}

    def fresh(self, name: str) -> str:
        unique, number = name, 1
        while unique in self._taken:
            unique, number = f"{name}_{number + 1}", number + 1
        self._taken.add(unique)
        return unique

    def constant(self, name: str, values: Any) -> ir.Value:
        tensor = ir.Tensor(np.asarray(values)) if isinstance(values, np.ndarray | np.generic) else values
        value = ir.Value(
            name=self.fresh(name), type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor
        )
        self.model.graph.register_initializer(value)
        return value

    def add(self, near: ir.Node | ir.Graph, kind: str, inputs: Sequence[Any], name: str, **attributes: Any) -> ir.Value:
        """The first output of a new node, in the same graph as `near`."""
        count = 3 if kind == "DynamicQuantizeLinear" else 1
        outputs = [ir.Value(name=self.fresh(name + suffix)) for suffix in ("", "_scale", "_zero_point")[:count]]
        node = ir.node(kind, inputs, attributes, outputs=outputs, name=self.fresh(f"{name}_{kind}"))
        near.prepend(node) if isinstance(near, ir.Node) else near.append(node)
        return outputs[0]

    def row_maxima(self, near: ir.Node | ir.Graph, value: ir.Value, name: str) -> ir.Value:
        if self.model.opset_imports[""] < _AXES_AS_INPUT:
            return self.add(near, "ReduceMax", [value], name, axes=[-1])
        return self.add(near, "ReduceMax", [value, self.constant(f"{name}_axes", np.array([-1], np.int64))], name)

    def take_over(self, old: ir.Value, new: ir.Value, suffix: str) -> None:
        """`new` gets the name, type and readers of `old`, except for the node that makes `new`."""
        name = old.name
        old.name = self.fresh(f"{name}{suffix}")
        new.name, new.type, new.shape = name, old.type, old.shape
        self.values[name] = new
        for reader, index in old.uses():
            if reader is not new.producer():
                reader.replace_input_with(index, new)
        replace_output(old, new)

    def finish(self) -> None:
        self.model.graph.sort()
        remove_unused(self.model)


def replace_output(old: ir.Value, new: ir.Value) -> None:
    graph = old.graph
    for index, output in enumerate(graph.outputs if graph is not None else ()):
        if output is old and graph is not None:
            graph.outputs[index] = new


def remove_unused(model: ir.Model) -> None:
    for node in reversed(list(all_nodes(model))):
        if node.graph is not None and not any(value.uses() or value.is_graph_output() for value in node.outputs):
            node.graph.remove(node, safe=True)
    for name, value in list(model.graph.initializers.items()):
        if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
            del model.graph.initializers[name]
