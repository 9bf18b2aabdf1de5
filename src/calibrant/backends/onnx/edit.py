"""Small tools for reading and changing a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

LARGE = 1024  # bytes; shape inference may need the values of smaller constants
_OPSET_WITH_AXES_AS_INPUT = 18
RUNTIME_DOMAIN = "com.microsoft"  # of the operators that only ONNX Runtime has


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """The nodes of the main graph, its subgraphs and the model's functions."""
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """The values that this graph defines itself, without those of its subgraphs."""
    computed = [value for node in graph for value in node.outputs]
    yield from dict.fromkeys([*graph.inputs, *graph.initializers.values(), *computed])


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The branches or the body that a node holds."""
    attributes = node.attributes.values()
    return [attribute.as_graph() for attribute in attributes if attribute.type == ir.AttributeType.GRAPH]


def is_op(node: ir.Node | None, *kinds: str) -> bool:
    """Whether the node is one of these standard operators."""
    return node is not None and node.domain in ("", "ai.onnx") and node.op_type in kinds


def kind_of(node: ir.Node) -> str:
    """The operator's name, after its domain if that is not the standard one."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    """An input, or None if it is left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def producer_of(node: ir.Node, index: int) -> ir.Node | None:
    """The node that computes an input, if any does."""
    value = input_at(node, index)
    return None if value is None else value.producer()


def only_consumer(value: ir.Value) -> ir.Node | None:
    """The node that reads a value, if nothing else sees it and both lie in the same graph."""
    if len(value.uses()) != 1 or value.is_graph_output():
        return None
    consumer = value.consumers()[0]
    return consumer if consumer.graph is value.graph else None


def set_input(node: ir.Node, index: int, value: ir.Value) -> None:
    """Replace an input, or add one that was left out."""
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def is_stored(value: ir.Value | None) -> bool:
    """Whether the value is an initializer."""
    return value is not None and value.is_initializer() and value.const_value is not None


def is_stored_float(value: ir.Value | None) -> bool:
    """Whether the value is an initializer of float32."""
    return is_stored(value) and stored(value).dtype == ir.DataType.FLOAT


def stored(value: ir.Value | None) -> ir.TensorProtocol:
    """The tensor of a value that `is_stored`."""
    assert value is not None and value.const_value is not None
    return value.const_value


def scalar_in(value: ir.Value | None) -> float | None:
    """The number that a value is, if it is a stored one."""
    return stored(value).numpy().item() if is_stored(value) and stored(value).size == 1 else None


def stored_shape(value: ir.Value | None) -> tuple[int, ...]:
    """The shape of a value that `is_stored`."""
    return tuple(stored(value).shape.numpy())


def fixed_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    """The shape of a value, if all its sizes are known."""
    if value is None or value.shape is None or not value.shape.is_static():
        return None
    return value.shape.numpy()


def is_large(tensor: ir.TensorProtocol) -> bool:
    """Whether the tensor is worth keeping outside the serialized graph."""
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= LARGE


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
        """Reserve this name, or if it is taken, the name with the first free number."""
        unique = name
        number = 1
        while unique in self._taken:
            number += 1
            unique = f"{name}_{number}"
        self._taken.add(unique)
        return unique

    def constant(self, name: str, values: Any) -> ir.Value:
        """A new initializer of the main graph, from an array or a tensor."""
        tensor = ir.Tensor(np.asarray(values)) if isinstance(values, np.ndarray | np.generic) else values
        value = ir.Value(
            name=self.fresh(name), type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor
        )
        self.model.graph.register_initializer(value)
        return value

    def integers(self, name: str, values: Any) -> ir.Value:
        """A new initializer of int64, such as a shape or a list of axes."""
        return self.constant(name, np.array(values, np.int64))

    def add(self, near: ir.Node | ir.Graph, kind: str, inputs: Sequence[Any], name: str, **attributes: Any) -> ir.Value:
        """The first output of a new node, which goes before the node `near` or at the end of that graph."""
        suffixes = ("", "_scale", "_zero_point") if kind == "DynamicQuantizeLinear" else ("",)
        outputs = [ir.Value(name=self.fresh(name + suffix)) for suffix in suffixes]
        node = ir.node(kind, inputs, attributes, outputs=outputs, name=self.fresh(f"{name}_{kind}"))
        if isinstance(near, ir.Node):
            near.prepend(node)
        else:
            near.append(node)
        return outputs[0]

    def add_runtimes_own(
        self, near: ir.Node, kind: str, inputs: Sequence[Any], name: str, **attributes: Any
    ) -> ir.Value:
        """As `add`, for an operator that only ONNX Runtime has."""
        output = self.add(near, kind, inputs, name, **attributes)
        node = output.producer()
        assert node is not None
        node.domain = RUNTIME_DOMAIN
        self.model.opset_imports.setdefault(RUNTIME_DOMAIN, 1)
        return output

    def row_maxima(self, near: ir.Node | ir.Graph, value: ir.Value, name: str) -> ir.Value:
        """The maxima along a value's last axis, which is kept."""
        if self.model.opset_imports[""] < _OPSET_WITH_AXES_AS_INPUT:
            return self.add(near, "ReduceMax", [value], name, axes=[-1])
        return self.add(near, "ReduceMax", [value, self.integers(f"{name}_axes", [-1])], name)

    def take_over(self, old: ir.Value, new: ir.Value, suffix: str) -> None:
        """Give `new` the name, type and consumers of `old`, except for its own producer. `old` gets the suffix."""
        name = old.name
        old.name = self.fresh(f"{name}{suffix}")
        new.name = name
        new.type = old.type
        new.shape = old.shape
        self.values[name] = new
        for consumer, index in old.uses():
            if consumer is not new.producer():
                consumer.replace_input_with(index, new)
        replace_output(old, new)

    def finish(self) -> None:
        """Put the nodes in running order, and remove what nothing reads."""
        self.model.graph.sort()
        remove_unused(self.model)


def replace_output(old: ir.Value, new: ir.Value) -> None:
    """Make a graph that returns `old` return `new`."""
    if old.graph is None:
        return
    outputs = old.graph.outputs
    for index, output in enumerate(outputs):
        if output is old:
            outputs[index] = new


def remove_unused(model: ir.Model) -> None:
    """Remove the nodes and initializers that nothing reads.

    onnx-ir's RemoveUnusedNodesPass also drops optional outputs, which would change the nodes that remain.
    """
    for node in reversed(list(all_nodes(model))):
        if node.graph is not None and not any(value.uses() or value.is_graph_output() for value in node.outputs):
            node.graph.remove(node, safe=True)
    for name, value in list(model.graph.initializers.items()):
        if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
            del model.graph.initializers[name]
