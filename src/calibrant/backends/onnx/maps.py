"""Outputs that hold maps, such as ZipMap's. onnx-ir has no such type, so it travels in the value's metadata."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

_KEY = "calibrant.map_type"


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """`onnx_ir.from_proto`, for any model. A value that holds maps comes out with no type."""
    if any(_holds_maps(info.type) for info in _value_infos(proto.graph)):
        original = proto
        proto = onnx.ModelProto()
        proto.CopyFrom(original)
        for info in _value_infos(proto.graph):
            if _holds_maps(info.type):
                info.metadata_props.add(key=_KEY, value=info.type.SerializeToString().hex())
                info.ClearField("type")
    return ir.from_proto(proto)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """`onnx_ir.to_proto`, with the types that `from_proto` set aside."""
    proto = ir.to_proto(model)
    for info in _value_infos(proto.graph):
        for entry in list(info.metadata_props):
            if entry.key == _KEY:
                info.type.ParseFromString(bytes.fromhex(entry.value))
                info.metadata_props.remove(entry)
    return proto


def graph_protos(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph and all its subgraphs."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graph_protos(attribute.g)


def _value_infos(main: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    for graph in graph_protos(main):
        yield from (*graph.input, *graph.output, *graph.value_info)


def _holds_maps(kind: onnx.TypeProto) -> bool:
    field = kind.WhichOneof("value")
    if field in ("sequence_type", "optional_type"):
        return _holds_maps(getattr(kind, field).elem_type)
    return field == "map_type"
