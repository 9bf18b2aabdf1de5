"""`Layer`: an operator with a constant weight, seen as a matrix of (outputs, inputs)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calibrant.core.network.graph import Constant, Network, Op
from calibrant.core.network.operators import WEIGHTED
from calibrant.core.stats import View, Window

BIAS_INDEX = 2  # among the inputs of Conv, ConvTranspose and Gemm


class OperatorInput(NamedTuple):
    """One input of an operator."""

    op: Op
    position: int

    @property
    def tensor(self) -> str:
        return self.op.input(self.position)


@dataclass(frozen=True, eq=False)
class Layer:
    """A weighted operator, together with the Add that holds a MatMul's bias."""

    op: Op
    weight_index: int  # among the operator's inputs
    weight: Constant
    axis: int | None  # of the stored weight, holding the output channels; None if it has no such axis
    view: View | None = None  # cuts the input into the rows that multiply the matrix, where that is how it computes
    bias_at: OperatorInput | None = None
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
        """The tensor after the bias."""
        last = self.bias_at.op if self.bias_at else self.op
        return last.outputs[0]

    @property
    def is_linear(self) -> bool:
        """Whether it multiplies the last axis of its input by a matrix."""
        return self.view is not None and self.op.kind != "Conv"

    @property
    def groups(self) -> int:
        return self.op.attributes.get("group", 1) if self.view else 1

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[:2] == (self.groups, 1)

    @property
    def taps(self) -> int:
        """The positions in a convolution's kernel."""
        return math.prod(self.weight.shape[2:]) if self.op.kind == "Conv" else 1

    @property
    def size(self) -> int:
        return self.weight.size

    @property
    def outputs(self) -> int:
        """The rows of the matrix."""
        return 1 if self.axis is None else self.weight.shape[self.axis]

    @property
    def columns(self) -> int:
        """The columns of the matrix: for a convolution, all taps of one group's input channels."""
        return self.size // self.outputs

    @property
    def input_channels(self) -> int:
        return self.columns // self.taps * self.groups

    @property
    def takes_bias(self) -> bool:
        """Whether the bias can change, or be added, without a further operator."""
        if self.view is None:
            return False
        has_free_slot = self.op.kind != "MatMul" and not self.op.input(BIAS_INDEX)
        return self.bias is not None or has_free_slot

    def matrix(self) -> np.ndarray:
        """Read the weight as (outputs, inputs)."""
        weight = self.weight.read()
        if self.axis is None:
            return weight.reshape(1, -1)
        return np.moveaxis(weight, self.axis, 0).reshape(self.outputs, -1)

    def stored(self, matrix: np.ndarray) -> np.ndarray:
        """A matrix of (outputs, inputs) in the weight's own layout."""
        if self.axis is None:
            return matrix.reshape(self.weight.shape)
        other_sizes = [size for axis, size in enumerate(self.weight.shape) if axis != self.axis]
        return np.moveaxis(matrix.reshape(self.outputs, *other_sizes), 0, self.axis)


def find_layers(network: Network) -> list[Layer]:
    """Each weighted operator with one float32 constant among its two factors."""
    candidates = (_as_layer(network, op) for op in network.ops if op.kind in WEIGHTED)
    return [layer for layer in candidates if layer]


def joins_bias(network: Network, layer: Layer) -> bool:
    """Whether a runtime runs the layer and its bias as one operator.

    A MatMul and its Add become one only if the input is a matrix, or can be reshaped to one ahead of time.
    """
    shape = network.shapes.get(layer.input)
    return layer.op.kind != "MatMul" or shape is None or len(shape) == 2 or None not in shape


def _as_layer(network: Network, op: Op) -> Layer | None:
    constant_factors = [index for index in (0, 1) if op.input(index) in network.constants]
    if len(constant_factors) != 1:
        return None
    weight_index = constant_factors[0]
    weight = network.constants[op.inputs[weight_index]]
    if not weight.is_float or weight.size == 0:
        return None
    if weight_index == 0:
        return _with_weight_on_the_left(op, weight)
    if op.kind == "ConvTranspose" and not op.channels_last:  # ONNX's keeps its bias as it is
        return Layer(op, 1, weight, axis=1)
    if op.kind == "MatMul":
        return _matmul(network, op, weight)

    bias = network.constants.get(op.input(BIAS_INDEX))
    bias_at = OperatorInput(op, BIAS_INDEX) if bias else None
    if op.kind == "ConvTranspose":
        return Layer(op, 1, weight, 1, None, bias_at, bias)
    if op.kind == "Gemm":
        axis = 0 if op.attributes.get("transB") else 1
        return Layer(op, 1, weight, axis, View(op.inputs[0], -1), bias_at, bias)
    return Layer(op, 1, weight, 0, View(op.inputs[0], op.channel_axis, _window(op, weight.shape[2:])), bias_at, bias)


def _with_weight_on_the_left(op: Op, weight: Constant) -> Layer | None:
    if op.kind in ("Conv", "ConvTranspose"):  # a constant image, and a kernel that is computed
        return None
    rank = len(weight.shape)
    if rank < 2:
        return Layer(op, 0, weight, axis=None)
    return Layer(op, 0, weight, axis=rank - 1 if op.attributes.get("transA") else rank - 2)


def _matmul(network: Network, op: Op, weight: Constant) -> Layer:
    if len(weight.shape) != 2:
        return Layer(op, 1, weight, axis=None)
    view = View(op.inputs[0], -1)
    add = network.only_consumer(op.outputs[0])
    if add is not None and add.kind == "Add":
        for position, name in enumerate(add.inputs):
            bias = network.constants.get(name)
            if bias is not None and bias.shape == weight.shape[1:]:
                return Layer(op, 1, weight, 1, view, OperatorInput(add, position), bias)
    return Layer(op, 1, weight, 1, view)


def _window(op: Op, kernel: tuple[int, ...]) -> Window | None:
    if math.prod(kernel) == 1:
        return None
    ones = (1,) * len(kernel)
    strides = tuple(op.attributes.get("strides", ones))
    dilations = tuple(op.attributes.get("dilations", ones))
    auto_pad = op.attributes.get("auto_pad", "NOTSET")
    if auto_pad.startswith("SAME"):
        return Window(kernel, strides, dilations, auto_pad)
    return Window(kernel, strides, dilations, tuple(op.attributes.get("pads", (0, 0) * len(kernel))))
