"""A flattened model as the plain records that planning works on."""

from collections.abc import Iterator
from itertools import count

import onnx_ir as ir

from calibrant.backends.onnx.edit import all_values, is_stored, is_stored_float, stored, stored_shape, subgraphs
from calibrant.backends.onnx.origins import Origin, origin_of
from calibrant.core.network.graph import Constant, Network, Op

_PLAIN_ATTRIBUTES = ("FLOAT", "FLOATS", "INT", "INTS", "STRING")


def describe(model: ir.Model, fingerprint: str = "") -> Network:
    """The network of a flattened model. Only tensors of known type count among its floats."""
    graphs = list(model.graphs())
    values = {value.name: value for graph in graphs for value in all_values(graph) if value.name}
    tensors = {name: value for name, value in values.items() if isinstance(value.type, ir.TensorType)}
    return Network(
        ops=list(_ops(model.graph, count())),
        inputs=tuple(str(value.name) for value in model.graph.inputs),
        outputs=tuple(str(value.name) for value in model.graph.outputs),
        returned=frozenset(str(value.name) for graph in graphs for value in graph.outputs),
        floats=frozenset(name for name, value in tensors.items() if _is_float_activation(value)),
        shapes={name: _sizes(value.shape) for name, value in tensors.items() if value.shape is not None},
        constants={name: _constant(value) for name, value in values.items() if is_stored(value)},
        fingerprint=fingerprint,
    )


def _is_float_activation(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT and not is_stored(value)


def _sizes(shape: ir.Shape) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in shape)


def _ops(graph: ir.Graph, scopes: Iterator[int]) -> Iterator[Op]:
    scope = next(scopes)
    for node in graph:
        for subgraph in subgraphs(node):
            yield from _ops(subgraph, scopes)
        # Other domains reuse standard names for other things, but their Q and DQ are the same.
        standard = node.domain in ("", "ai.onnx") or node.op_type in ("QuantizeLinear", "DequantizeLinear")
        yield Op(
            str(node.name),
            node.op_type if standard else f"{node.domain}.{node.op_type}",
            tuple((value.name or "") if value is not None else "" for value in node.inputs),
            tuple(value.name or "" for value in node.outputs),
            {
                name: attribute.value
                for name, attribute in node.attributes.items()
                if attribute.type.name in _PLAIN_ATTRIBUTES
            },
            scope,
        )


def _constant(value: ir.Value) -> Constant:
    origin = origin_of(value) or Origin("")
    return Constant(stored_shape(value), is_stored_float(value), stored(value).numpy, origin.name, origin.transposed)
