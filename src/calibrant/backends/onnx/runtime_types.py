"""Asks ONNX Runtime for the types that ONNX cannot infer: those behind the runtime's own operators."""

import onnx
import onnx_ir as ir

from calibrant.backends.onnx.edit import all_nodes
from calibrant.backends.onnx.maps import graph_protos
from calibrant.backends.onnx.normalize import without_weights
from calibrant.backends.onnx.save import staging
from calibrant.backends.onnx.session import Session
from calibrant.errors import CalibrantError


def add_runtime_types(model: ir.Model) -> None:
    """Fill in the missing types and shapes of a flattened model, if ONNX's own inference stopped short.

    The runtime infers them when it loads a model, and saves those that the model mentions by name.
    """
    computed = [value for node in all_nodes(model) for value in node.outputs if value.name]
    if not any(_inference_stopped_at(value) for value in computed if value.uses()):
        return
    inferred = _inferred_types(model)
    for value in computed:
        found = inferred.get(str(value.name))
        if found is None:
            continue
        if value.type is None:
            value.type = ir.serde.deserialize_type_proto_for_type(found)
        if value.shape is None and not value.is_graph_output():
            value.shape = ir.serde.deserialize_type_proto_for_shape(found)


def _inference_stopped_at(value: ir.Value) -> bool:
    producer = value.producer()
    assert producer is not None
    return value.type is None or (value.shape is None and not onnx.defs.has(producer.op_type, producer.domain))


def _inferred_types(model: ir.Model) -> dict[str, onnx.TypeProto]:
    proto = ir.to_proto(without_weights(model))
    for graph in graph_protos(proto.graph):
        mentioned = {info.name for info in (*graph.value_info, *graph.output)}
        names = [name for node in graph.node for name in node.output if name and name not in mentioned]
        graph.value_info.extend(onnx.ValueInfoProto(name=name) for name in names)
    with staging() as stage:
        saved = stage.weights.with_name("typed.onnx")
        try:
            Session(stage.write(proto.SerializeToString()), "", level="none", threads=1, optimized_to=saved)
        except CalibrantError:  # a model for another runtime can still have its weights quantized
            return {}
        typed = onnx.load(saved, load_external_data=False)
    infos = [info for graph in graph_protos(typed.graph) for info in (*graph.value_info, *graph.output)]
    return {info.name: info.type for info in infos if _holds_tensors(info.type)}


def _holds_tensors(kind: onnx.TypeProto) -> bool:
    field = kind.WhichOneof("value")
    if field in ("sequence_type", "optional_type"):
        return _holds_tensors(getattr(kind, field).elem_type)
    return field == "tensor_type" and kind.tensor_type.elem_type != onnx.TensorProto.UNDEFINED
