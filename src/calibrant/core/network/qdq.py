"""Reads the grids out of any Q/DQ model, whichever tool wrote it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from calibrant.core.network.graph import Network, Op
from calibrant.core.numerics import FORMATS, Grid, Scheme


@dataclass(frozen=True)
class QdqTensor:
    """A quantized activation, known by its QuantizeLinear, or stored codes, known by their DequantizeLinear or Cast."""

    op: Op
    dtype: str  # the name of the number format, or NumPy's name for one that Calibrant lacks
    scale: np.ndarray
    zero_point: np.ndarray
    is_constant: bool

    @property
    def tensor(self) -> str:
        return self.op.inputs[0]

    @property
    def grid(self) -> Grid | None:
        """The tensor's grid, if it has one scale and a format that Calibrant knows."""
        if self.scale.size != 1 or self.dtype not in FORMATS:
            return None
        return Grid(Scheme(self.dtype), self.scale.reshape(()), self.zero_point.reshape(()))


def find_qdq_tensors(network: Network) -> list[QdqTensor]:
    """The quantized tensors whose scale and zero point are constants."""
    found = (_foldable(network, op) if op.kind == "Cast" else _qdq_tensor(network, op) for op in network.ops)
    return [tensor for tensor in found if tensor]


def _qdq_tensor(network: Network, op: Op) -> QdqTensor | None:
    stored = network.constants.get(op.input(0))
    codes = stored if op.kind == "DequantizeLinear" else None
    if op.kind != "QuantizeLinear" and codes is None:
        return None
    if not all(name in network.constants for name in op.inputs[1:] if name):
        return None

    scale = network.constants[op.input(1)].read().astype(np.float32)
    if op.input(2):
        zero_point = network.constants[op.input(2)].read()
    else:
        zero_point = np.zeros(scale.shape, codes.read().dtype if codes else np.uint8)
    return QdqTensor(
        op, _format_name(zero_point.dtype), scale, zero_point.astype(np.int32), is_constant=stored is not None
    )


def _foldable(network: Network, cast: Op) -> QdqTensor | None:
    """Codes that a Cast, maybe a Sub, and a Mul turn into a weight."""
    codes = network.constants.get(cast.inputs[0])
    if codes is None or codes.is_float or len(codes.shape) < 2:
        return None
    operands = {}
    consumer = network.only_consumer(cast.outputs[0])
    for kind in ("Sub", "Mul"):
        if consumer and consumer.kind == kind and consumer.inputs[1] in network.constants:
            operands[kind] = network.constants[consumer.inputs[1]].read().squeeze()
            consumer = network.only_consumer(consumer.outputs[0])
    dtype = _format_name(codes.read().dtype)
    if "Mul" not in operands or dtype not in FORMATS:
        return None
    scale = operands["Mul"].astype(np.float32)
    zero_point = operands.get("Sub", np.zeros(scale.shape)).astype(np.int32)
    return QdqTensor(cast, dtype, scale, zero_point, is_constant=True)


def _format_name(dtype: np.dtype) -> str:
    names = {np.dtype(number.element_type): name for name, number in FORMATS.items()}
    return names.get(dtype, dtype.name)
