"""Shortens the names that a converter has joined from all operators that it fused. They can outweigh a small model."""

from __future__ import annotations

from dataclasses import replace

from calibrant.backends.litert.graph import Graph
from calibrant.backends.litert.layouts import WEIGHT_LAYOUTS


def with_short_names(graph: Graph) -> Graph:
    """Edges, layers and quantized activations keep theirs, by which they are matched with the float model's."""
    layers = (operator for operator in graph.operators if operator.code in (*WEIGHT_LAYOUTS, "BATCH_MATMUL"))
    kept = {name for operator in layers for name in operator.outputs}
    kept.update(name for subgraph in graph.subgraphs for name in (*subgraph.inputs, *subgraph.outputs))
    tensors = dict(graph.tensors)
    for name, tensor in graph.tensors.items():
        first = name.partition(";")[0]
        short = first if tensor.data is not None else first.rpartition("/")[2]  # the result lists weights by name
        is_matched = name in kept or tensor.is_quantized_activation
        if not is_matched and tensor.stored_name is None and short not in graph.tensors:
            tensors[name] = replace(tensor, stored_name=short.encode())
    return replace(graph, tensors=tensors)
