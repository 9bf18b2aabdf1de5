"""`Layer`: an operator with a constant weight, seen as a matrix of (outputs, inputs)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from calibrant.planning.network import Constant, Network, Op
from calibrant.stats import View, Window

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
RECURRENT = ("LSTM", "GRU", "RNN")


@dataclass(frozen=True, eq=False)
class Layer:
    op: Op
    weight_index: int
    weight: Constant
    axis: int | None  # of the stored weight, holding the output channels
    view: View | None = None  # of the input, if its rows multiply the matrix
    bias_at: tuple[Op, int] | None = None
    bias: Constant | None = None

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def input(self) -> str:
        return self.op.inputs[1 - self.weight_index]

    @property
    def weight_name(self) -> str:
        return self.op.inputs[self.weight_index]

    @property
    def output(self) -> str:
        """After the bias, where a separate Add holds it."""
        return (self.bias_at[0] if self.bias_at else self.op).outputs[0]

    @property
    def is_linear(self) -> bool:
        return self.view is not None and self.op.kind != "Conv"

    @property
    def groups(self) -> int:
        return self.op.attributes.get("group", 1) if self.view else 1

    @property
    def taps(self) -> int:
        return math.prod(self.weight.shape[2:]) if self.op.kind == "Conv" else 1

    @property
    def size(self) -> int:
        return math.prod(self.weight.shape)

    @property
    def outputs(self) -> int:
        return 1 if self.axis is None else self.weight.shape[self.axis]

    @property
    def columns(self) -> int:
        return self.size // self.outputs

    @property
    def takes_bias(self) -> bool:
        """Whether the bias can change, or be added, at no cost."""
        return self.view is not None and (self.bias is not None or (self.op.kind != "MatMul" and not self.op.input(2)))

    def matrix(self) -> np.ndarray:
        weight = self.weight.read()
        return weight.reshape(1, -1) if self.axis is None else _leading(weight, self.axis)

    def stored(self, matrix: np.ndarray) -> np.ndarray:
        """A matrix in the weight's own layout."""
        shape = list(self.weight.shape)
        if self.axis is None:
            return matrix.reshape(shape)
        return np.moveaxis(matrix.reshape(shape.pop(self.axis), *shape), 0, self.axis)


def _leading(weight: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(weight, axis, 0).reshape(weight.shape[axis], -1)


def find_layers(network: Network) -> list[Layer]:
    return [layer for op in network.ops if op.kind in WEIGHTED and (layer := _layer(network, op))]


def _layer(network: Network, op: Op) -> Layer | None:
    stored = [index for index in (0, 1) if op.input(index) in network.constants]
    if len(stored) != 1 or (stored == [0] and op.kind.startswith("Conv")):
        return None
    index = stored[0]
    weight, source = network.constants[op.inputs[index]], op.inputs[1 - index]
    rank = len(weight.shape)
    if not weight.is_float or not math.prod(weight.shape):
        return None
    if index == 0:
        return Layer(op, 0, weight, rank - 2 + op.attributes.get("transA", 0) if rank > 1 else None)
    if op.kind == "ConvTranspose":
        return Layer(op, 1, weight, 1)
    if rank != 2 and op.kind == "MatMul":
        return Layer(op, 1, weight, None)
    if op.kind == "MatMul":
        add = network.only_reader(op.outputs[0])
        for at, name in enumerate(add.inputs if add and add.kind == "Add" else ()):
            if add and name in network.constants and network.constants[name].shape == weight.shape[1:]:
                return Layer(op, 1, weight, 1, View(source, -1), (add, at), network.constants[name])
        return Layer(op, 1, weight, 1, View(source, -1))
    bias = network.constants.get(op.input(2))
    if op.kind == "Gemm":
        axis, view = 1 - op.attributes.get("transB", 0), View(source, -1)
    else:
        axis, view = 0, View(source, 1, _window(op, weight.shape[2:]))
    return Layer(op, 1, weight, axis, view, (op, 2) if bias else None, bias)


def _window(op: Op, kernel: tuple[int, ...]) -> Window | None:
    if math.prod(kernel) == 1:
        return None
    ones, mode = (1,) * len(kernel), op.attributes.get("auto_pad", "NOTSET")
    pads = mode if mode.startswith("SAME") else tuple(op.attributes.get("pads", (0, 0) * len(kernel)))
    return Window(kernel, tuple(op.attributes.get("strides", ones)), tuple(op.attributes.get("dilations", ones)), pads)
