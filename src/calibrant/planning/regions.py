"""Finds the tensors whose channels can be rescaled by changing only constants, leaving the model's result the same."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from calibrant.planning.network import Op
from calibrant.planning.placement import PlacedLayer, Placement

_PER_CHANNEL = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")
_PER_ELEMENT = ("Identity", "LeakyRelu", "Relu")

Slot = tuple[Op, int]  # a constant input of an operator


@dataclass(eq=False)
class Region:
    """Tensors that share gains. `sources` and `scales` put the gains in, and `sinks` take them out."""

    channels: int
    axis: int
    tensors: list[str] = field(default_factory=list)
    sinks: list[PlacedLayer] = field(default_factory=list)
    sources: list[PlacedLayer] = field(default_factory=list)
    scales: list[Slot] = field(default_factory=list)  # of normalizations
    offsets: list[Slot] = field(default_factory=list)
    ceiling: float = math.inf
    linear: bool = True  # nothing but reshaping lies between its ends, so it can be shifted too

    @property
    def restored(self) -> bool:
        """Without sinks, operators added after its quantizer take the gains out."""
        return not self.sinks


def find_region(placement: Placement, start: PlacedLayer) -> Region | None:
    """The closed region around a layer's input, if there is one."""
    layer = start.layer
    assert layer.view
    channels = layer.columns // layer.taps * layer.groups
    region, network = Region(channels, layer.view.axis), placement.network
    pending = [layer.input]
    while pending:
        tensor = pending.pop()
        if tensor in region.tensors:
            continue
        maker = network.producer.get(tensor)
        if maker is None or tensor in network.returned:
            return None
        region.tensors.append(tensor)
        if not _add_source(placement, region, maker):
            if not _passes(placement, region, maker):
                return None
            pending += network.activations(maker)
        for op in network.readers[tensor]:
            sink = placement.layers.get(op.name)
            if sink and sink.scheme and sink.layer.view and sink.layer.view.axis == region.axis:
                if op.inputs.count(tensor) > 1 or sink.layer.input != tensor or placement.shares_weight(sink):
                    return None
                region.sinks.append(sink)
            elif _passes(placement, region, op):
                pending += op.outputs
            else:
                return None
    return region


def find_exit(placement: Placement, source: PlacedLayer) -> Region | None:
    """A convolution's quantized output, if only float operators read it."""
    layer, network = source.layer, placement.network
    if layer.op.kind != "Conv" or source.mode != "static":
        return None
    tensor = network.after_activation(layer.output)
    region = Region(layer.weight.shape[0], 1, list(dict.fromkeys([layer.output, tensor])))
    if [q.readers for q in placement.on(tensor)] != [None] or not _add_source(placement, region, layer.op):
        return None
    for op in network.readers[tensor]:
        integer = any(placement.for_all(network.after_activation(name)) for name in op.outputs)
        if integer or op.name in placement.layers or op.scope != layer.op.scope:
            return None
    region.linear, region.ceiling = tensor == layer.output, network.ceiling(network.producer[tensor]) or math.inf
    return region


def _add_source(placement: Placement, region: Region, op: Op) -> bool:
    network = placement.network
    maker = network.producer.get(op.input(0)) if op.kind == "Add" else None
    for candidate in (op, maker, network.producer.get(op.input(1)) if op.kind == "Add" else None):
        source = placement.layers.get(candidate.name) if candidate else None
        if source and source.layer.output == op.outputs[0]:
            layer = source.layer
            per_channel = (
                source.scheme is not None and source.scheme.granularity == "channel" and source.mode != "weights"
            )
            fits = layer.view and layer.view.axis == region.axis and (layer.bias or not layer.op.input(2))
            if not (per_channel and fits) or placement.shares_weight(source):
                return False
            region.sources.append(source)
            region.linear = False
            return layer.weight.shape[layer.axis or 0] == region.channels
    if region.axis != -1 or placement.settings[op.name].exclude:
        return False
    vectors = [(op, i) for i, name in enumerate(op.inputs) if _is_vector(placement, name, region.channels)]
    if op.kind in ("LayerNormalization", "RMSNormalization"):
        if len(vectors) != sum(map(bool, op.inputs)) - 1:
            return False
        region.scales += vectors[:1]
        region.offsets += vectors[1:]
        return True
    if op.kind == "Mul" and len(vectors) == 1:
        region.scales += vectors
        return True
    if op.kind == "Add" and len(vectors) == 1:  # the end of a normalization spelt out
        inner = op.inputs[1 - vectors[0][1]]
        scaling = network.producer.get(inner)
        if scaling and scaling.kind == "Mul" and network.only_reader(inner) and _add_source(placement, region, scaling):
            region.offsets += vectors
            return True
    return False


def _passes(placement: Placement, region: Region, op: Op) -> bool:
    """Whether positive gains on the operator's inputs come out the same on its output."""
    network = placement.network
    if len(op.outputs) != 1 or op.input(0) not in network.floats:
        return False
    ends = [network.shapes.get(name) for name in (*network.activations(op), *op.outputs)]
    if op.kind == "Reshape":
        return region.axis == -1 and all(shape and shape[-1] == region.channels for shape in ends)
    region.linear = False
    if op.kind == "Clip" and (ceiling := network.ceiling(op)) and placement.on(op.outputs[0]):
        region.ceiling = min(region.ceiling, ceiling)
        return True
    if op.kind == "Add":
        return len(ends) == 3 and all(
            s and len(s) == len(ends[0] or ()) and s[region.axis] == region.channels for s in ends
        )
    return op.kind in _PER_ELEMENT or (op.kind in _PER_CHANNEL and region.axis == 1)


def _is_vector(placement: Placement, name: str, size: int) -> bool:
    constant = placement.network.constants.get(name)
    return constant is not None and constant.shape[-1:] == (size,) and math.prod(constant.shape) == size
