"""Fingerprints, which bind statistics and plans to the model that they were made for."""

import onnx_ir as ir
import xxhash

from calibrant.backends.onnx.edit import all_nodes, stored

EXPORTERS_NAME = "pkg.calibrant.exporters_name"  # in the metadata of a module's node that was renamed


def with_exporters_names(model: ir.Model) -> ir.Model:
    """A module's graph as the files of the first two releases name its nodes. Any other model is returned as it is."""
    if not any(EXPORTERS_NAME in node.metadata_props for node in all_nodes(model)):
        return model
    copy = model.clone()
    for node in all_nodes(copy):
        node.name = node.metadata_props.get(EXPORTERS_NAME, node.name)
    return copy


def fingerprint(model: ir.Model) -> str:
    """A hash of the nodes and of each weight under its name.

    It does not depend on how the weights are stored: their order, their encoding, or the file that holds them.
    Nor does it depend on declared shapes, so a model whose batch size was freed keeps its statistics.
    """
    digest = xxhash.xxh3_128()
    for node in all_nodes(model):
        opset = model.opset_imports.get(node.domain)
        digest.update(repr((node.name, node.domain, opset, node.op_type, _tensor_names(node))).encode())
        digest.update(repr(_plain_attributes(node)).encode())
        for name, tensor in sorted(_tensor_attributes(node).items()):
            _add_tensor(digest, name, tensor)
    for graph in model.graphs():
        digest.update(repr([value.name for value in graph.outputs]).encode())
        for name, value in sorted(graph.initializers.items()):
            _add_tensor(digest, name, stored(value))
    return digest.hexdigest()


def first_fingerprint(model: ir.Model) -> str:
    """The fingerprint in the files of Calibrant's first release. It must never change.

    It hashes the weights in their stored order and without their names.
    """
    digest = xxhash.xxh3_128()
    for node in all_nodes(model):
        digest.update(repr((node.op_type, _tensor_names(node), _plain_attributes(node))).encode())
    for graph in model.graphs():
        for value in graph.initializers.values():
            digest.update(_content(stored(value)))
    for node in all_nodes(model):
        for tensor in _tensor_attributes(node).values():
            digest.update(_content(tensor))
    return digest.hexdigest()


def _tensor_names(node: ir.Node) -> list[str | None]:
    return [None if value is None else value.name for value in (*node.inputs, *node.outputs)]


def _plain_attributes(node: ir.Node) -> list[tuple[str, object]]:
    """Those that hold numbers or text, by name."""
    return sorted(
        (name, attribute.value)
        for name, attribute in node.attributes.items()
        if attribute.type.name.startswith(("INT", "FLOAT", "STR"))
    )


def _tensor_attributes(node: ir.Node) -> dict[str, ir.TensorProtocol]:
    return {
        name: attribute.as_tensor()
        for name, attribute in node.attributes.items()
        if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref()
    }


def _add_tensor(digest: xxhash.xxh3_128, name: str, tensor: ir.TensorProtocol) -> None:
    digest.update(repr((name, int(tensor.dtype), tensor.shape.numpy())).encode())
    digest.update(_content(tensor))


def _content(tensor: ir.TensorProtocol) -> bytes:
    if tensor.dtype == ir.DataType.STRING:
        return repr(tensor.numpy().tolist()).encode()
    return tensor.tobytes()
