"""Reads the grids and codes out of any Q/DQ model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from calibrant.numerics import FORMATS, Grid, Scheme
from calibrant.planning.network import Network, Op


@dataclass(frozen=True)
class Found:
    """A quantized activation, known by its QuantizeLinear, or stored codes, known by their DequantizeLinear."""

    op: Op
    dtype: str
    scale: np.ndarray
    zero_point: np.ndarray
    is_constant: bool

    @property
    def tensor(self) -> str:
        return self.op.inputs[0]

    @property
    def grid(self) -> Grid | None:
        """Where there is one scale, in a format that Calibrant knows."""
        if self.scale.size != 1 or self.dtype not in FORMATS:
            return None
        return Grid(Scheme(self.dtype), self.scale.reshape(()), self.zero_point.reshape(()))


def find_quantizers(network: Network) -> list[Found]:
    found = []
    for op in network.ops:
        codes = network.constants.get(op.input(0))
        if not (op.kind == "QuantizeLinear" or (op.kind == "DequantizeLinear" and codes)):
            continue
        if op.input(1) not in network.constants or (op.input(2) and op.input(2) not in network.constants):
            continue
        scale = network.constants[op.input(1)].read().astype(np.float32)
        if op.input(2):
            zero_point = network.constants[op.input(2)].read()
        else:
            zero_point = np.zeros(scale.shape, codes.read().dtype if codes and op.kind[0] == "D" else np.uint8)
        dtype = "fp8" if zero_point.dtype.name == "float8_e4m3fn" else zero_point.dtype.name
        found.append(Found(op, dtype, scale, zero_point.astype(np.int32), codes is not None))
    return found
