"""Finds the tensors whose channels can be rescaled by changing only constants, leaving the model's result the same.

A positive gain for each channel passes through Relu, pooling and residual Adds unchanged (Nagel et al. 2019,
"Data-Free Quantization Through Weight Equalization and Bias Correction"). So a region is closed where every tensor
in it comes from a layer or normalization that can put the gains in, and goes to layers that can take them out.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from calibrant.core.network.graph import Op
from calibrant.core.network.layers import BIAS_INDEX, OperatorInput
from calibrant.graph.planning.entries import Mode
from calibrant.graph.planning.placement import PlacedLayer, Placement

_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")
_PIECEWISE_LINEAR = ("Identity", "LeakyRelu", "Relu")
_NORMALIZATIONS = ("LayerNormalization", "RMSNormalization")


@dataclass(frozen=True, eq=False)
class Region:
    """Tensors that share one transform of their channels."""

    axis: int  # of the channels
    tensors: tuple[str, ...]
    consumers: tuple[PlacedLayer, ...]  # take the transform out
    producers: tuple[PlacedLayer, ...]  # put it in
    scales: tuple[OperatorInput, ...] = ()  # the factors of normalizations, which put it in too
    offsets: tuple[OperatorInput, ...] = ()  # and the terms that they add
    ceiling: float = math.inf  # the bound of a Clip in it, which no channel may be raised beyond

    @property
    def is_closed(self) -> bool:
        """Whether only constants change. Otherwise, operators added after its quantizer take the transform out."""
        return bool(self.consumers)


def find_closed_region(placement: Placement, start: PlacedLayer) -> Region | None:
    """The closed region around a layer's input, if there is one."""
    assert start.layer.view
    return _Search(placement, start.layer.input_channels, start.layer.view.axis).around(start.layer.input)


def find_open_region(placement: Placement, producer: PlacedLayer) -> Region | None:
    """A convolution's quantized output, if only float operators read it."""
    network = placement.network
    layer = producer.layer
    if layer.op.kind != "Conv" or producer.mode is not Mode.STATIC:
        return None
    tensor = network.after_activation(layer.output)
    quantizers = placement.quantizers.on(tensor)
    if len(quantizers) != 1 or not quantizers[0].serves_all:
        return None
    if not _can_scale_outputs(placement, producer, layer.outputs, axis=1):
        return None
    for op in network.consumers[tensor]:
        gives_integers = any(placement.quantizers.for_all(network.after_activation(name)) for name in op.outputs)
        if gives_integers or op.name in placement.layers or op.scope != layer.op.scope:
            return None
    return Region(
        axis=1,
        tensors=tuple(dict.fromkeys([layer.output, tensor])),
        consumers=(),
        producers=(producer,),
        ceiling=network.ceiling(network.producer[tensor]) or math.inf,
    )


def _can_scale_outputs(placement: Placement, placed: PlacedLayer, channels: int, axis: int) -> bool:
    """Whether the layer's own scale for each channel absorbs a gain, so that its weights round as before."""
    layer = placed.layer
    absorbs_gains = placed.scheme.granularity == "channel" if placed.scheme else placed.widened
    if not absorbs_gains:
        return False
    if layer.view is None or layer.view.axis != axis or layer.outputs != channels:
        return False
    has_computed_bias = layer.bias is None and bool(layer.op.input(BIAS_INDEX))
    return not has_computed_bias and not placement.shares_weight(placed)


class _Search:
    """Grows a region from one tensor, in both directions, until it closes or meets an operator that it cannot pass."""

    def __init__(self, placement: Placement, channels: int, axis: int) -> None:
        self._placement = placement
        self._network = placement.network
        self._channels = channels
        self._axis = axis
        self._consumers: list[PlacedLayer] = []
        self._producers: list[PlacedLayer] = []
        self._scales: list[OperatorInput] = []
        self._offsets: list[OperatorInput] = []
        self._passed: list[Op] = []

    def around(self, start: str) -> Region | None:
        tensors: list[str] = []
        pending = [start]
        while pending:
            tensor = pending.pop()
            if tensor in tensors:
                continue
            tensors.append(tensor)
            neighbours = self._neighbours(tensor)
            if neighbours is None:
                return None
            pending += neighbours

        return Region(
            axis=self._axis,
            tensors=tuple(tensors),
            consumers=tuple(self._consumers),
            producers=tuple(self._producers),
            scales=tuple(self._scales),
            offsets=tuple(self._offsets),
            ceiling=min((self._network.ceiling(op) or math.inf for op in self._passed), default=math.inf),
        )

    def _neighbours(self, tensor: str) -> list[str] | None:
        """The tensors that must share this one's gains, or None if it cannot have any."""
        producer = self._network.producer.get(tensor)
        if producer is None or tensor in self._network.returned:
            return None
        neighbours: list[str] = []
        if not self._start_at(producer):
            if not self._pass_through(producer):
                return None
            neighbours += self._network.activations(producer)

        for op in self._network.consumers[tensor]:
            placed = self._placement.layers.get(op.name)
            if placed and placed.may_change and placed.layer.view and placed.layer.view.axis == self._axis:
                reads_it_only_as_input = placed.layer.input == tensor and op.inputs.count(tensor) == 1
                if not reads_it_only_as_input or self._placement.shares_weight(placed):
                    return None
                self._consumers.append(placed)
            elif self._pass_through(op):
                neighbours += op.outputs
            else:
                return None
        return neighbours

    def _start_at(self, op: Op) -> bool:
        """Have the operator put the gains in, if it can."""
        if placed := self._layer_ending_in(op):
            can_scale = _can_scale_outputs(self._placement, placed, self._channels, self._axis)
            if can_scale:
                self._producers.append(placed)
            return can_scale
        if self._axis != -1 or self._placement.settings[op.name].exclude:
            return False
        operands = (operand for operand in self._placement.quantizers.operands if operand.slot.op is op)
        if any(operand.scheme.format.bits <= 8 for operand in operands):
            return False  # its constants are rounded to one grid, which gains would make too coarse

        vectors = [
            OperatorInput(op, position) for position, name in enumerate(op.inputs) if self._is_channel_vector(name)
        ]
        if op.kind in _NORMALIZATIONS:
            parameters = [name for name in op.inputs[1:] if name]
            if len(vectors) != len(parameters):
                return False
            self._scales += vectors[:1]
            self._offsets += vectors[1:]
            return True
        if op.kind == "Mul" and len(vectors) == 1:
            self._scales += vectors
            return True
        if op.kind == "Add" and len(vectors) == 1:  # the end of a normalization that is spelt out
            scaled = op.inputs[1 - vectors[0].position]
            scaling = self._network.producer.get(scaled)
            is_private = self._network.only_consumer(scaled) and not self._placement.quantizers.on(scaled)
            if scaling and scaling.kind == "Mul" and is_private and self._start_at(scaling):
                self._offsets += vectors
                return True
        return False

    def _layer_ending_in(self, op: Op) -> PlacedLayer | None:
        """The layer that this operator is, or whose bias it adds."""
        candidates = [op]
        if op.kind == "Add":
            candidates += [self._network.producer[name] for name in op.inputs if name in self._network.producer]
        for candidate in candidates:
            placed = self._placement.layers.get(candidate.name)
            if placed and placed.layer.output == op.outputs[0]:
                return placed
        return None

    def _pass_through(self, op: Op) -> bool:
        """Take the operator into the region, if positive gains on its inputs come out the same on its output."""
        commutes = self._commutes(op)
        if commutes:
            self._passed.append(op)
        return commutes

    def _commutes(self, op: Op) -> bool:
        network = self._network
        if len(op.outputs) != 1 or op.input(0) not in network.floats:
            return False
        shapes = [network.shapes.get(name, ()) for name in (*network.activations(op), *op.outputs)]
        if op.kind == "Reshape":
            return self._axis == -1 and all(shape[-1:] == (self._channels,) for shape in shapes)
        if op.kind == "Clip":  # its quantizer then clips in its place
            return bool(network.ceiling(op) and self._placement.quantizers.on(op.outputs[0]))
        if op.kind == "Add":
            same_known_rank = len({len(shape) for shape in shapes}) == 1 and all(shapes)
            return len(shapes) == 3 and same_known_rank and all(s[self._axis] == self._channels for s in shapes)
        if op.kind in _POOLS or (op.kind in ("Pad", "Resize") and op.channels_last):
            return self._axis == op.channel_axis
        return op.kind in _PIECEWISE_LINEAR

    def _is_channel_vector(self, name: str) -> bool:
        constant = self._network.constants.get(name)
        return constant is not None and constant.shape[-1:] == (self._channels,) and constant.size == self._channels
