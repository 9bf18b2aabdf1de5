"""Which weighted nodes run on integer kernels: observed in ONNX Runtime's optimized graph, or predicted."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import onnx
import onnx_ir as ir

from calibrant.backends.onnx.edit import all_nodes
from calibrant.backends.onnx.save import staging
from calibrant.backends.onnx.session import Providers, Session
from calibrant.measure.kernels import NodeKernel
from calibrant.network.graph import Network
from calibrant.network.weighted import INTEGER_KERNELS, WeightedNode, weighted_nodes


def observed_kernels(
    model: ir.Model, network: Network, name: str, reasons: Mapping[str, str], providers: Providers
) -> list[NodeKernel]:
    nodes, marked = weighted_nodes(network), model.clone()
    marks = {node.op.name: f"<<{index}>>" for index, node in enumerate(nodes)}
    for inner in all_nodes(marked):  # fused nodes keep a name as part of theirs
        inner.name = marks.get(str(inner.name), inner.name)
    with staging() as stage:
        path = stage.weights.with_name("optimized.onnx")
        Session.of(marked, name, stage, providers=providers, level="extended", optimized_to=path)
        optimized = list(_nodes(onnx.load(path, load_external_data=False).graph))
    running = [node for node in optimized if re.search("Conv|Gemm|MatMul|Attention|LSTM|GRU|RNN", node.op_type)]
    by_mark = {mark: node.op_type for node in running for mark in re.findall(r"<<\d+>>", node.name)}
    by_operand = {operand: node.op_type for node in running for operand in (*node.input, *node.output)}
    kernels = []
    for node in nodes:
        kernel = (
            by_mark.get(marks[node.op.name]) or by_operand.get(node.weight) or by_operand.get(node.op.outputs[0], "")
        )
        integer = kernel in INTEGER_KERNELS
        reason = "" if integer else reasons.get(node.op.name) or _why_float(network, node, kernel)
        kernels.append(NodeKernel(node.op.name, node.kind, integer, kernel, reason))
    return kernels


def predicted_kernels(network: Network, reasons: Mapping[str, str]) -> list[NodeKernel]:
    kernels = []
    for node in weighted_nodes(network):
        integer = node.weight_quantized and node.input_quantized
        reason = "" if integer else reasons.get(node.op.name) or _why_float(network, node, node.kind)
        kernels.append(NodeKernel(node.op.name, node.kind, integer, "", reason))
    return kernels


def _why_float(network: Network, node: WeightedNode, kernel: str) -> str:
    if not kernel:
        return "it is not in the optimized graph"
    if not node.weight_quantized:
        return "its weight is not quantized"
    if not node.input_quantized:
        return "its input is not quantized"
    zero_point = (
        network.constants.get(network.producer[node.op.inputs[0]].input(2))
        if node.op.inputs[0] in network.producer
        else None
    )
    number = zero_point.read().dtype.name if zero_point else "uint8"
    if number not in ("uint8", "int8"):
        return f"the runtime has no kernel for {number} activations"
    reader = network.only_consumer(network.after_activation(node.op.outputs[0]))
    if node.kind == "Conv" and (reader is None or reader.kind != "QuantizeLinear"):
        return "its output is not quantized"
    return "the runtime did not fuse it" + ("; uint8 activations fuse more often" if number == "int8" else "")


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        yield from (inner for attribute in node.attribute if attribute.HasField("g") for inner in _nodes(attribute.g))
