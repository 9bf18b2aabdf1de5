"""Which weighted nodes run on integer kernels: observed in ONNX Runtime's optimized graph, or predicted."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import onnx
import onnx_ir as ir

from calibrant.backends.onnx.marks import marked, marks_in, marks_of
from calibrant.backends.onnx.save import staging
from calibrant.backends.onnx.session import Providers, Session
from calibrant.core.network.graph import Network
from calibrant.core.network.weighted import INTEGER_KERNELS, WeightedNode, weighted_nodes
from calibrant.data import Batch
from calibrant.evaluate.kernels import NodeKernel

_COMPUTING = re.compile("Conv|Gemm|MatMul|Attention|LSTM|GRU|RNN")


def observed_kernels(
    model: ir.Model, network: Network, name: str, reasons: Mapping[str, str], providers: Providers
) -> list[NodeKernel]:
    """A fused node keeps the name of one that it replaces as part of its own, or else its operands."""
    nodes = weighted_nodes(network)
    marks = marks_of(network)
    kinds = {node.kind for node in nodes}
    optimized = _optimized_nodes(marked(model, marks), name, providers)
    running = [node for node in optimized if _COMPUTING.search(node.op_type) or node.op_type in kinds]
    by_mark = {mark: node.op_type for node in running for mark in marks_in(node.name)}
    by_operand = {operand: node.op_type for node in running for operand in (*node.input, *node.output) if operand}

    kernels = []
    for node in nodes:
        kernel = by_mark.get(marks[node.op.name]) or by_operand.get(node.weight) or by_operand.get(node.op.outputs[0])
        if kernel in INTEGER_KERNELS:
            reason = ""
        elif kernel:
            reason = reasons.get(node.op.name) or unquantized_operand(node) or _why_not_fused(network, node)
        else:
            reason = reasons.get(node.op.name) or "it is not in the optimized graph"
        kernels.append(NodeKernel(node.op.name, node.kind, kernel in INTEGER_KERNELS, kernel or "", reason))
    return kernels


def predicted_kernels(network: Network, reasons: Mapping[str, str]) -> list[NodeKernel]:
    """For a runtime that is not at hand: a node counts as integer if both its operands are quantized."""
    kernels = []
    for node in weighted_nodes(network):
        integer = node.weight_quantized and node.input_quantized
        reason = "" if integer else reasons.get(node.op.name) or unquantized_operand(node)
        kernels.append(NodeKernel(node.op.name, node.kind, integer, "", reason))
    return kernels


def with_multiply_adds(
    kernels: Sequence[NodeKernel], model: ir.Model, network: Network, name: str, batch: Batch, providers: Providers
) -> list[NodeKernel]:
    """Runs the model once to learn its shapes. Nodes inside If, Loop and Scan are left uncounted."""
    nodes = [node for node in weighted_nodes(network) if node.op.scope == 0 and node.input]
    if not nodes:
        return list(kernels)
    outputs = {node.op.name: next(filter(None, node.op.outputs)) for node in nodes}
    tensors = {node.input for node in nodes} | set(outputs.values())
    probe = model.clone()
    values = ir.convenience.create_value_mapping(probe.graph)
    for tensor in sorted(tensors):
        query = ir.node("Shape", [values[tensor]], outputs=[ir.val(f"{tensor}^shape", ir.DataType.INT64)])
        probe.graph.append(query)
        probe.graph.outputs.append(query.outputs[0])
    session = Session.of(probe, name, providers=providers, level="none", packed=False)
    found = session.run(batch.feed, batch.record.origin)
    shapes = {tensor: found[f"{tensor}^shape"].tolist() for tensor in tensors}
    counts = {node.op.name: node.multiply_adds(shapes[node.input], shapes[outputs[node.op.name]]) for node in nodes}
    return [replace(kernel, multiply_adds=counts.get(kernel.name)) for kernel in kernels]


def _optimized_nodes(model: ir.Model, name: str, providers: Providers) -> list[onnx.NodeProto]:
    with staging() as stage:
        path = stage.weights.with_name("optimized.onnx")
        Session.of(model, name, stage, providers=providers, level="extended", optimized_to=path)
        return list(_all_nodes(onnx.load(path, load_external_data=False).graph))


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _all_nodes(attribute.g)


def unquantized_operand(node: WeightedNode) -> str:
    """The reason why no runtime could give the node an integer kernel, or "" if there is none."""
    if not node.weight_quantized:
        return "its weight is not quantized"
    if not node.input_quantized:
        return "its input is not quantized"
    return ""


def _why_not_fused(network: Network, node: WeightedNode) -> str:
    dequantize = network.producer[node.input]
    if dequantize.kind != "DequantizeLinear":
        return f"its input comes from {dequantize.kind}, not straight from a DequantizeLinear"
    zero_point = network.constants.get(dequantize.input(2))
    number = zero_point.read().dtype.name if zero_point else "uint8"
    if number not in ("uint8", "int8"):
        return f"the runtime has no kernel for {number} activations"
    consumer = network.only_consumer(network.after_activation(node.op.outputs[0]))
    if node.kind == "Conv" and (consumer is None or consumer.kind != "QuantizeLinear"):
        return "its output is not quantized"
    if number == "int8":
        return "the runtime did not fuse it; uint8 activations fuse more often"
    return "the runtime did not fuse it"
