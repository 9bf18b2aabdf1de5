"""What runs on integers. LiteRT chooses an operator's kernel by the types of its tensors, so the file tells."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from calibrant.backends.litert.graph import FLOAT, Graph, Operator
from calibrant.backends.litert.layouts import UNSCALED, file_position
from calibrant.core.network.graph import Network
from calibrant.core.network.weighted import WeightedNode, weighted_nodes
from calibrant.evaluate.kernels import NodeKernel
from calibrant.graph.planning.target import Target

_CONVERSIONS = ("DENSIFY", "DEQUANTIZE", "QUANTIZE")


def node_kernels(graph: Graph, network: Network, reasons: Mapping[str, str]) -> list[NodeKernel]:
    """`reasons` say why nodes were left in float."""
    operators = {operator.name: operator for operator in graph.operators}
    kernels = []
    for node in weighted_nodes(network):
        operator = operators[node.op.name]
        weight = graph.tensors[operator.inputs[file_position(operator, node.operand)]]
        is_integer = "int" in weight.type
        name = operator.name.removesuffix(UNSCALED)
        reason = "" if is_integer else reasons.get(name) or _why_float(node)
        kernel = f"{operator.code} ({_input_type(graph, operator, node)} x {weight.type})"
        kernels.append(NodeKernel(name, node.kind, is_integer, kernel, reason, _multiply_adds(graph, node)))
    return kernels


def notices(graph: Graph, network: Network, target: Target | None) -> Iterator[str]:
    """What a user of a device without float kernels must know."""
    computing = [op for op in network.ops if op.attributes["code"] not in _CONVERSIONS]
    in_float = [op for op in computing if not network.floats.isdisjoint((*op.inputs, *op.outputs))]
    has_integer_activations = any(tensor.is_quantized_activation for tensor in graph.tensors.values())
    if target and in_float and has_integer_activations:
        without_kernel = [
            op for op in in_float if op.kind not in ("Conv", "ConvTranspose", "Gemm") and target.why_float(network, op)
        ]
        counts = Counter(op.attributes["code"] for op in without_kernel or in_float)
        listed = ", ".join(f"{count} {code}" for code, count in counts.most_common())
        cause = f"These have no integer kernel: {listed}" if without_kernel else f"They are {listed}"
        yield (
            f"The model is not full-integer: {len(in_float)} of its {len(computing)} operators run in float. {cause}. "
            "It needs a device with float kernels."
        )


def _why_float(node: WeightedNode) -> str:
    return "its input is not quantized" if node.weight_quantized else "its weight is not quantized"


def _input_type(graph: Graph, operator: Operator, node: WeightedNode) -> str:
    given = graph.tensors.get(operator.input(file_position(operator, 0 if node.operand else 1)))
    return given.type if given else FLOAT


def _multiply_adds(graph: Graph, node: WeightedNode) -> int | None:
    """For the shapes that the model was converted with. Inside other subgraphs they are left uncounted."""
    given = graph.tensors.get(node.input)
    output = graph.tensors.get(node.op.outputs[0]) if node.op.outputs else None
    if node.op.scope != 0 or not (given and given.shape and output and output.shape):
        return None
    if node.op.channels_last:
        applied_to = given if node.kind == "ConvTranspose" else output
        return node.weights[0].size * math.prod(applied_to.shape[:-1])
    return node.multiply_adds(given.shape, output.shape)
