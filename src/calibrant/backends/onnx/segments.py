"""Cuts a model into pieces that run one after another, so that only one piece's activations are in memory.

A cut is the position of the first node after it.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import onnx_ir as ir

from calibrant.backends.onnx.edit import is_op, is_stored, stored, subgraphs
from calibrant.core.network.operators import WEIGHTED

# Smaller segments hold fewer activations at once, and cost more sessions and calls.
_LAYERS_PER_SEGMENT = 2
_WEIGHTS_PER_SEGMENT = 64 << 20
_RESIZE_SIZES = 3  # the place among its inputs


@dataclass(frozen=True)
class Segment:
    """A run of nodes as a model of its own. It is a view, which shares its nodes with the whole model."""

    model: ir.Model
    inputs: Sequence[str]
    outputs: Sequence[str]
    kept: frozenset[str]  # what later nodes read, of its own outputs and of earlier values


class Cutter:
    """Makes segments of nodes that are in running order: by default, those of the main graph.

    It erases the shapes of their outputs: exporters leave stale sizes there, which a runtime would enforce on an input.
    """

    def __init__(self, model: ir.Model, nodes: Sequence[ir.Node] | None = None) -> None:
        self._model = model
        self.nodes = list(model.graph if nodes is None else nodes)
        self._reads = [list(_values_read(node)) for node in self.nodes]
        self._last_read_at = {value.name: index for index, values in enumerate(self._reads) for value in values}
        self._made_at = {str(value.name): -1 for value in model.graph.inputs}
        for index, node in enumerate(self.nodes):
            for value in node.outputs:
                if not _sizes_a_resize(value):
                    value.shape = None
                if value.name:
                    self._made_at.setdefault(value.name, index)

    def live_at(self, cut: int) -> frozenset[str]:
        """The values that are made before a cut and read after it."""
        made_at = self._made_at.items()
        return frozenset(name for name, index in made_at if index < cut <= self._last_read_at.get(name, -1))

    def segment(self, start: int, stop: int, fetch: Collection[str] = ()) -> Segment:
        """The nodes between two cuts. Their outputs are what later nodes read, and the tensors to `fetch`."""
        nodes = self.nodes[start:stop]
        kept = self.live_at(stop)
        made = {value.name: value for node in nodes for value in node.outputs if value.name}
        read = dict.fromkeys(value for values in self._reads[start:stop] for value in values if value.name not in made)
        inputs = [value for value in read if not is_stored(value)]
        outputs = [value for name, value in made.items() if name in kept or name in fetch]
        graph = ir.GraphView(
            inputs,
            outputs,
            nodes=nodes,
            initializers=[value for value in read if is_stored(value)],
            opset_imports=self._model.opset_imports,
            name="segment",
        )
        model = ir.Model(graph, ir_version=self._model.ir_version)  # type: ignore[arg-type]
        return Segment(model, [str(value.name) for value in inputs], [str(value.name) for value in outputs], kept)


def split(model: ir.Model, fetch: Collection[str]) -> list[Segment]:
    """Segments of a few layers each. The cuts do not depend on what is fetched, so neither do the values."""
    cutter = Cutter(model)
    stuck = {value.name for node in cutter.nodes for value in node.outputs if not can_fetch(value)}
    cuts = [cut for cut in _even_cuts(cutter.nodes) if cut > 0 and stuck.isdisjoint(cutter.live_at(cut))]
    return [cutter.segment(start, stop, fetch) for start, stop in pairwise([0, *cuts, len(cutter.nodes)])]


def can_fetch(value: ir.Value) -> bool:
    """Whether a value is a tensor of a known type that NumPy has itself."""
    return isinstance(value.type, ir.TensorType) and value.type.dtype.numpy().isbuiltin == 1


def _sizes_a_resize(value: ir.Value) -> bool:
    """ONNX Runtime refuses a Resize if it knows the rank of its input, and not how many sizes it gets."""
    return any(is_op(node, "Resize") and index == _RESIZE_SIZES for node, index in value.uses())


def _even_cuts(nodes: Sequence[ir.Node]) -> Iterator[int]:
    layers = 0
    weights = 0
    for index, node in enumerate(nodes):
        size = sum(stored(value).size for value in node.inputs if is_stored(value))
        if is_op(node, *WEIGHTED):
            if layers >= _LAYERS_PER_SEGMENT or weights + size > _WEIGHTS_PER_SEGMENT:
                yield index
                layers = 0
                weights = 0
            layers += 1
        weights += size


def _values_read(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, and what its subgraphs take from outside."""
    yield from (value for value in node.inputs if value is not None)
    for graph in subgraphs(node):
        for inner in graph:
            yield from (value for value in _values_read(inner) if value.graph is not graph)
