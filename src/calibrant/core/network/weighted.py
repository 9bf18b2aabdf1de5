"""Finds every weight of a model, whichever operator holds it and whichever tool quantized it.

A weight is a stored matrix, or a stored tensor of more axes. Biases, scales and other vectors are none.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from calibrant.core.network.graph import Constant, Network, Op
from calibrant.core.network.operators import QDQ, RECURRENT, RESHAPING, SHAPE_QUERIES, WEIGHTED

# The inputs that hold the weights of operators which compute on integers.
_INTEGER_OPERANDS = {
    "ConvInteger": (1,),
    "DynamicQuantizeLSTM": (1, 2),
    "DynamicQuantizeMatMul": (1,),
    "MatMulInteger": (1, 0),
    "MatMulIntegerToFloat": (1, 0),
    "MatMulNBits": (1,),
    "QAttention": (1,),
    "QGemm": (3, 0),
    "QLinearConv": (3,),
    "QLinearConvTranspose": (3,),
    "QLinearMatMul": (3, 0),
}
INTEGER_KERNELS = frozenset(_INTEGER_OPERANDS)
_OPERANDS = {
    **dict.fromkeys((*WEIGHTED, "FusedConv", "FusedGemm", "FusedMatMul"), (1, 0)),
    **dict.fromkeys(RECURRENT, (1, 2)),
    **_INTEGER_OPERANDS,
}
# On its way to its operator a weight may pass these, as their first input.
_ON_THE_WAY = frozenset({*RESHAPING, *QDQ, "Cast", "Slice", "Split"})
# Other standard operators only look their constants up or add them, and so do these of other domains.
_MULTIPLYING = ("Attention", "DeformConv", "Einsum")
_NOT_MULTIPLYING = ("GatherBlockQuantized", "GroupQueryAttention", "MultiHeadAttention", "RotaryEmbedding")
_SMALLEST_TABLE = 257  # values; a smaller constant of such an operator is more likely a setting than a weight
_LONGEST_WAY = 32  # operators between a stored weight and the one that computes with it


def bits_of(dtype: str) -> int:
    """The width of a number type, from a name such as "uint4" or "float8_e4m3fn"."""
    digits = re.search(r"\d+", dtype)
    return int(digits[0]) if digits else 8


@dataclass(frozen=True, eq=False)
class Weight:
    """A stored tensor."""

    name: str
    size: int
    constant: Constant | None  # None for numbers in an operator's attributes

    @cached_property
    def dtype(self) -> str:
        """NumPy's name for it. Unless that is float32, the weight is read to find out."""
        return "float32" if self.constant is None or self.constant.is_float else self.constant.read().dtype.name

    @property
    def bytes(self) -> int:
        return math.ceil(self.size * bits_of(self.dtype) / 8)

    @property
    def is_quantized(self) -> bool:
        """Whether it is stored as integers, or as floats of at most 8 bits."""
        return "int" in self.dtype or bits_of(self.dtype) <= 8


@dataclass(frozen=True)
class WeightedNode:
    op: Op
    weights: tuple[Weight, ...]
    operand: int  # the input that has the first of them
    weight_quantized: bool  # in storage, or by a QuantizeLinear on its way
    input_quantized: bool

    @property
    def kind(self) -> str:
        """The operator's name, without its domain."""
        return _kind(self.op)

    @property
    def weight(self) -> str:
        return self.weights[0].name

    @property
    def input(self) -> str:
        """The activation that the weight is multiplied with."""
        if self.operand:
            return self.op.input(0)
        return self.op.input(_OPERANDS.get(self.kind, (1,))[0])

    def multiply_adds(self, input_shape: Sequence[int], output_shape: Sequence[int]) -> int:
        """The number of weights, times that of the places where they are applied."""
        size = sum(weight.size for weight in self.weights)
        if self.kind == "MatMulNBits":  # its codes are packed
            size = self.op.attributes["K"] * self.op.attributes["N"]
        if "ConvTranspose" in self.kind:
            return size * math.prod(input_shape) // max(input_shape[1], 1)
        if "Conv" in self.kind:
            return size * math.prod(output_shape) // max(output_shape[1], 1)
        if "Embed" in self.kind:
            return 0
        if "MatMul" in self.kind or "Gemm" in self.kind:
            return math.prod(output_shape) * _inner_size(self, input_shape)
        return size * math.prod(input_shape[:-1])


def _inner_size(node: WeightedNode, input_shape: Sequence[int]) -> int:
    """The length of the sums in a matrix product."""
    is_transposed = bool(node.op.attributes.get("transA" if node.operand else "transB"))
    is_last = bool(node.operand) != is_transposed
    return input_shape[-1] if is_last or len(input_shape) < 2 else input_shape[-2]


def weighted_nodes(network: Network) -> list[WeightedNode]:
    """The operators that multiply by a weight."""
    found = (_holder(network, op) for op in network.ops if _multiplies(op))
    return [node for node in found if node]


def table_nodes(network: Network) -> list[WeightedNode]:
    """The other operators that hold a weight, such as a Gather from an embedding table."""
    others = (op for op in network.ops if not _multiplies(op) and op.kind not in (*_ON_THE_WAY, *SHAPE_QUERIES))
    found = (_holder(network, op) for op in others if not _stored_behind(network, op.outputs[0]))
    return [node for node in found if node]


def _kind(op: Op) -> str:
    return op.kind.rpartition(".")[2]


def _multiplies(op: Op) -> bool:
    kind = _kind(op)
    is_standard = kind == op.kind
    return kind in _OPERANDS or kind in _MULTIPLYING or not (is_standard or kind in _NOT_MULTIPLYING)


def _holder(network: Network, op: Op) -> WeightedNode | None:
    kind = _kind(op)
    operands = _OPERANDS.get(kind, range(1 if kind == "GatherBlockQuantized" else len(op.inputs)))
    by_operand = {index: _weights(network, op.input(index), any_size=kind in _OPERANDS) for index in operands}
    by_operand = {index: weights for index, weights in by_operand.items() if weights}
    if not by_operand:
        return _attribute_holder(op)
    operand = next(iter(by_operand))
    weights = tuple({weight.name: weight for each in by_operand.values() for weight in each}.values())
    if kind in INTEGER_KERNELS:
        return WeightedNode(op, weights, operand, weight_quantized=True, input_quantized=True)
    is_quantized = _is_dequantized(network, op.input(operand)) or all(weight.is_quantized for weight in weights)
    return WeightedNode(op, weights, operand, is_quantized, _is_on_a_grid(network, op.input(0 if operand else 1)))


def _is_on_a_grid(network: Network, tensor: str) -> bool:
    """Whether an activation comes from DequantizeLinear, at once or through operators that only select its values."""
    pending = {tensor}
    while pending:
        producer = network.producer.get(pending.pop())
        if producer is None:
            return False
        if producer.kind == "Concat":
            pending.update(producer.inputs)
        elif producer.kind == "MaxPool" or producer.picks_nearest:
            pending.add(producer.input(0))
        elif producer.kind != "DequantizeLinear":
            return False
    return True


def _attribute_holder(op: Op) -> WeightedNode | None:
    """The linear models, support vector machines and trees of ai.onnx.ml keep their numbers in attributes."""
    if not op.kind.startswith("ai.onnx.ml.") or not _kind(op).endswith(("Classifier", "Regressor")):
        return None
    lists = [value for value in op.attributes.values() if isinstance(value, list | tuple)]
    size = sum(isinstance(number, float) for numbers in lists for number in numbers)
    return WeightedNode(op, (Weight(op.name, size, None),), 1, weight_quantized=False, input_quantized=False)


def _weights(network: Network, tensor: str, any_size: bool) -> list[Weight]:
    found = []
    for name in _stored_behind(network, tensor):
        constant = network.constants[name]
        is_matrix = sum(size > 1 for size in constant.shape) > 1
        if any_size or (is_matrix and constant.size >= _SMALLEST_TABLE):
            weight = Weight(name, constant.size, constant)
            if any_size or weight.dtype not in ("bool", "int32", "int64", "object"):  # masks, indices and text
                found.append(weight)
    return found


def _stored_behind(network: Network, tensor: str, steps: int = _LONGEST_WAY) -> list[str]:
    """The stored tensors that this one is made of; none if it depends on the model's input."""
    if tensor in network.constants:
        return [tensor]
    producer = network.producer.get(tensor)
    if producer is None or not steps:
        return []
    if producer.kind in _ON_THE_WAY:
        return _stored_behind(network, producer.input(0), steps - 1)
    if producer.kind not in ("Concat", "Mul", "Sub"):
        return []
    parts = []
    for name in producer.inputs:
        parts.append(_stored_behind(network, name, steps - 1))
        if not parts[-1]:
            return []
    if producer.kind == "Concat":
        return list(dict.fromkeys(name for part in parts for name in part))
    return max(parts, key=lambda part: network.constants[part[0]].size)  # the other is its scale or zero point


def _is_dequantized(network: Network, tensor: str) -> bool:
    producer = network.producer.get(tensor)
    while producer is not None and producer.kind in _ON_THE_WAY and producer.kind != "DequantizeLinear":
        producer = network.producer.get(producer.input(0))
    return producer is not None and producer.kind == "DequantizeLinear"
