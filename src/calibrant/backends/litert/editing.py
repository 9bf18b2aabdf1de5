"""`LiteRtEditor`: builds a new graph from an old one, one subgraph after another."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from calibrant.backends.litert.graph import Graph, Names, Operator, Options, Quantization, Subgraph, Tensor


class LiteRtEditor:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._names = Names([*graph.tensors, *(operator.name for operator in graph.operators)])
        self._operators: list[Operator] = []
        self.tensors = dict(graph.tensors)

    def fresh(self, wanted: str) -> str:
        """A name that no tensor or operator has."""
        return self._names.fresh(wanted)

    def put(self, tensor: Tensor) -> str:
        """Add a tensor, or replace the one of its name."""
        self.tensors[tensor.name] = tensor
        return tensor.name

    def constant(self, wanted: str, values: np.ndarray, quantization: Quantization | None = None) -> str:
        return self.put(Tensor.constant(self.fresh(wanted), values, quantization))

    def append(self, operator: Operator) -> None:
        """Add an operator to the end of the subgraph that is being built."""
        self._operators.append(operator)

    def compute(self, code: str, inputs: list[str], output: Tensor, options: Options | None = None) -> str:
        """Append a new operator, and give the name of its output."""
        self.append(Operator(self.fresh(f"{output.name}/{code}"), code, tuple(inputs), (self.put(output),), options))
        return output.name

    def rebuilt(self, build: Callable[[Subgraph], None]) -> Graph:
        """The graph with the operators that `build` appends for each subgraph. Inputs and outputs keep their names."""
        subgraphs = []
        for subgraph in self._graph.subgraphs:
            self._operators = []
            build(subgraph)
            subgraphs.append(replace(subgraph, operators=tuple(self._operators)))
        used = {name: self.tensors[name] for subgraph in subgraphs for name in subgraph.tensor_numbers}
        return replace(self._graph, tensors=used, subgraphs=tuple(subgraphs))
