"""Cuts a model into pieces that run one after another, so that only one piece's activations are in memory."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx

from calibrant.network.operators import WEIGHTED

_LAYERS = 2
_ELEMENTS = 64 << 20


@dataclass(frozen=True)
class Segment:
    model: onnx.ModelProto
    inputs: list[str]
    outputs: list[str]
    kept: frozenset[str]  # what later segments read


def even_cuts(graph: onnx.GraphProto) -> set[int]:
    """Nodes to start a segment at. They do not depend on what is fetched, so neither do the values."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    cuts, layers, elements = set(), 0, 0
    for index, node in enumerate(graph.node):
        size = sum(sizes.get(name, 0) for name in node.input)
        if node.op_type in WEIGHTED:
            if layers >= _LAYERS or elements + size > _ELEMENTS:
                cuts.add(index)
                layers = elements = 0
            layers += 1
        elements += size
    return cuts


def split(model: onnx.ModelProto, cuts: Collection[int], fetch: Collection[str]) -> list[Segment]:
    """A cut that a value of unknown type would cross is left out."""
    graph = model.graph
    infos = {info.name: info for info in (*graph.value_info, *graph.output, *graph.input)}
    weights = {tensor.name: tensor for tensor in graph.initializer}
    reads = [list(_reads(node)) for node in graph.node]
    last_read = {name: index for index, names in enumerate(reads) for name in names}
    born = {info.name: -1 for info in graph.input} | {
        n: i for i, node in enumerate(graph.node) for n in node.output if n
    }

    def crossing(cut: int) -> frozenset[str]:
        return frozenset(name for name, index in born.items() if index < cut <= last_read.get(name, -1))

    typed = {name for name, info in infos.items() if info.type.tensor_type.elem_type}
    starts = [0, *(cut for cut in sorted(cuts) if cut and crossing(cut) <= typed)]
    segments = []
    for start, stop in zip(starts, [*starts[1:], len(reads)], strict=True):
        read, kept = dict.fromkeys(name for names in reads[start:stop] for name in names), crossing(stop)
        inputs = [name for name in read if born.get(name, stop) < start]
        outputs = [name for name, index in born.items() if start <= index < stop and (name in kept or name in fetch)]
        inner = [infos[name] for name, i in born.items() if start <= i < stop and name in typed and name not in outputs]
        piece = onnx.helper.make_graph(
            graph.node[start:stop],
            graph.name or "segment",
            [_loosened(infos[name]) if born[name] >= 0 else infos[name] for name in inputs],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [weights[name] for name in read if name in weights],
            value_info=[_loosened(info) for info in inner],
        )
        part = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, graph=piece)
        segments.append(Segment(part, inputs, outputs, kept))
    return segments


def _loosened(info: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """Exporters leave stale sizes on inner tensors, which a runtime would enforce on an input."""
    return onnx.helper.make_tensor_value_info(info.name, info.type.tensor_type.elem_type, None)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from (name for inner in attribute.g.node for name in _reads(inner))
            yield from (output.name for output in attribute.g.output)
