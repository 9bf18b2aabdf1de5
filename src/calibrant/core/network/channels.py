"""What the operators around a tensor tell about it: which axis holds its channels, and which of its values matter."""

import math
from collections.abc import Mapping

from calibrant.core.network.graph import Network, Op
from calibrant.core.network.layers import Layer
from calibrant.core.network.operators import MOVERS
from calibrant.core.stats import View

# These leave a convolution's channels on the axis where they were.
_KEEP_CHANNELS = ("Add", "AveragePool", "Clip", "LeakyRelu", "MaxPool", "Relu")

_ANY = (-math.inf, math.inf)
# Beyond these bounds, the operator's output is constant to well within a step of any 8-bit grid.
_SATURATING = {"Gelu": (-4.0, math.inf), "HardSwish": (-3.0, math.inf), "Sigmoid": (-12.0, 12.0), "Tanh": (-6.0, 6.0)}
_SILU = (-6.0, math.inf)
_MAGNIFY_SMALL_VALUES = ("Div", "Log", "Pow", "Reciprocal", "Sqrt")


def channel_view(network: Network, layers: Mapping[str, Layer], tensor: str) -> View | None:
    """The rows that describe a tensor's channels, where its channel axis is certain. `layers` are by name."""
    for op in network.consumers[tensor]:
        layer = layers.get(op.name)
        if layer and layer.view and layer.input == tensor:
            return layer.view
    producer = network.producer.get(tensor)
    while producer and producer.kind in _KEEP_CHANNELS and not producer.channels_last:
        producer = network.producer.get(producer.inputs[0])
    if producer and producer.channels_last:
        return View(tensor, -1)
    return View(tensor, 1) if producer and producer.kind == "Conv" else None


def useful_range(network: Network, tensor: str) -> tuple[float, float]:
    """The bounds beyond which no consumer can tell the tensor's values apart: a SiLU does not care about -90."""
    consumers = network.consumers[tensor]
    if tensor in network.returned or not consumers:
        return _ANY
    if gate := self_gate(network, tensor):
        return _SILU if gate.kind == "Sigmoid" else (_hard_sigmoid_range(gate)[0], math.inf)
    lows, highs = zip(*(_useful_to(network, op) for op in consumers), strict=True)
    return min(lows), max(highs)


def self_gate(network: Network, tensor: str) -> Op | None:
    """The Sigmoid or HardSigmoid g, if all that happens to the tensor x is x * g(x)."""
    consumers = network.consumers[tensor]
    if len(consumers) != 2 or consumers[0].kind not in ("Sigmoid", "HardSigmoid"):
        return None
    gate, product = consumers
    return gate if product.kind == "Mul" and network.only_consumer(gate.outputs[0]) is product else None


def _useful_to(network: Network, op: Op) -> tuple[float, float]:
    if op.kind in MOVERS:
        lows, highs = zip(*(useful_range(network, name) for name in op.outputs), strict=True)
        return min(lows), max(highs)
    if op.kind == "HardSigmoid":
        return _hard_sigmoid_range(op)
    if op.kind in _SATURATING and not _is_magnified(network, op.outputs[0]):
        return _SATURATING[op.kind]
    return _ANY


def _hard_sigmoid_range(op: Op) -> tuple[float, float]:
    slope = op.attributes.get("alpha", 0.2)
    offset = op.attributes.get("beta", 0.5)
    return (-offset / slope, (1 - offset) / slope) if slope > 0 else _ANY


def _is_magnified(network: Network, tensor: str) -> bool:
    for op in network.consumers[tensor]:
        if op.kind in _MAGNIFY_SMALL_VALUES:
            return True
        if op.kind in (*MOVERS, "Add", "Sub") and any(_is_magnified(network, name) for name in op.outputs):
            return True
    return False
