"""Finds the weighted nodes of a quantized model, whichever tool wrote it."""

from __future__ import annotations

from dataclasses import dataclass

from calibrant.network.graph import Network, Op
from calibrant.network.operators import RECURRENT, WEIGHTED

INTEGER_KERNELS = frozenset(
    {
        "ConvInteger",
        "DynamicQuantizeLSTM",
        "DynamicQuantizeMatMul",
        "MatMulInteger",
        "MatMulIntegerToFloat",
        "MatMulNBits",
        "QAttention",
        "QGemm",
        "QLinearConv",
        "QLinearConvTranspose",
        "QLinearMatMul",
    }
)
_ON_THE_WAY = ("Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True)
class WeightedNode:
    op: Op
    weight: str  # the stored tensor
    weight_quantized: bool
    input_quantized: bool

    @property
    def kind(self) -> str:
        return self.op.kind.rpartition(".")[2]


def weighted_nodes(network: Network) -> list[WeightedNode]:
    found = []
    for op in network.ops:
        integer = op.kind.rpartition(".")[2] in INTEGER_KERNELS
        if not integer and op.kind not in (*WEIGHTED, *RECURRENT):
            continue
        for index in (3 if op.kind.startswith("QLinear") or op.kind.endswith("QGemm") else 1, 0):
            weight, quantized = _origin(network, op.input(index))
            if weight in network.constants and (integer or quantized or network.constants[weight].is_float or index):
                maker = network.producer.get(op.input(index == 0))
                given = maker is not None and maker.kind == "DequantizeLinear"
                found.append(WeightedNode(op, weight, integer or quantized, integer or given))
                break
    return found


def _origin(network: Network, tensor: str) -> tuple[str, bool]:
    quantized = False
    while (op := network.producer.get(tensor)) and op.kind in _ON_THE_WAY:
        tensor, quantized = op.inputs[0], quantized or op.kind == "DequantizeLinear"
    return tensor, quantized
