"""`Placement`: which weights and tensors get a quantizer, before any range is known."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from calibrant.numerics import Scheme
from calibrant.planning.layers import Layer
from calibrant.planning.network import Network, Op
from calibrant.planning.recipe import Settings
from calibrant.planning.targets import Target
from calibrant.stats import View


@dataclass(eq=False)
class Quantizer:
    tensor: str
    scheme: Scheme
    settings: Settings
    readers: list[str] | None  # the operators that read it quantized; None for all, the model's outputs too
    source: str  # the tensor whose range it takes
    fixed: tuple[float, int] | None = None

    def feeds(self, op: Op) -> bool:
        return self.readers is None or op.name in self.readers


@dataclass(eq=False)
class PlacedLayer:
    layer: Layer
    settings: Settings
    mode: str = "float"  # or "static", "dynamic", "weights"
    reason: str = ""
    scheme: Scheme | None = None


@dataclass(eq=False)
class Placement:
    network: Network
    target: Target
    settings: Mapping[str, Settings]  # by operator name
    defaults: Settings
    unusable: Mapping[str, str]  # tensors that have no usable range, and why
    layers: dict[str, PlacedLayer] = field(default_factory=dict)
    quantizers: dict[tuple[str, str], Quantizer] = field(default_factory=dict)  # by tensor and format
    operands: list[tuple[Op, int, Scheme]] = field(default_factory=list)  # constants other than weights and biases
    tables: dict[str, list[Op]] = field(default_factory=dict)  # embedding tables, and their Gathers
    left_float: dict[str, tuple[str, str]] = field(default_factory=dict)  # other weighted operators: kind, reason

    def add(self, tensor: str, scheme: Scheme, settings: Settings, reader: Op | None = None) -> Quantizer:
        """Quantize a tensor for one reader, or for all of them."""
        new = Quantizer(tensor, scheme, settings, [], tensor)
        quantizer = self.quantizers.setdefault((tensor, scheme.dtype), new)
        if reader is None:
            quantizer.readers = None
        elif quantizer.readers is not None and reader.name not in quantizer.readers:
            quantizer.readers.append(reader.name)
        return quantizer

    def on(self, tensor: str) -> list[Quantizer]:
        found = (self.quantizers.get((tensor, dtype)) for dtype in self.target.activations)
        return [quantizer for quantizer in found if quantizer]

    def for_all(self, tensor: str) -> Quantizer | None:
        """The quantizer that serves every reader of a tensor."""
        return next((quantizer for quantizer in self.on(tensor) if quantizer.readers is None), None)

    def feeding(self, op: Op, tensor: str) -> Quantizer | None:
        """The quantizer that an operator reads a tensor through: its own if it has one, else the one for all."""
        return min((q for q in self.on(tensor) if q.feeds(op)), key=lambda q: q.readers is None, default=None)

    def shares_weight(self, placed: PlacedLayer) -> bool:
        """A weight that several layers use is stored once, so it cannot be tuned to one of them."""
        return sum(op.name in self.layers for op in self.network.readers[placed.layer.weight_name]) > 1

    def tied_layer(self, table: str) -> PlacedLayer | None:
        """The layer whose matrix is this embedding table."""
        for placed in self.layers.values():
            layer = placed.layer
            transposed = layer.weight.transposed and layer.weight.source == table and layer.axis == 1
            if placed.scheme and layer.is_linear and (transposed or (layer.weight_name == table and layer.axis == 0)):
                return placed
        return None

    def view_of(self, tensor: str) -> View | None:
        """The rows that describe a quantized tensor's channels, where its channel axis is certain."""
        for op in self.network.readers[tensor]:
            if (placed := self.layers.get(op.name)) and placed.layer.view and placed.layer.input == tensor:
                return placed.layer.view
        return View(tensor, 1) if self.target.placement == "chains" and self._follows_convolution(tensor) else None

    def _follows_convolution(self, tensor: str) -> bool:
        op = self.network.producer.get(tensor)
        while op and op.kind in ("Add", "AveragePool", "Clip", "LeakyRelu", "MaxPool", "Relu"):
            op = self.network.producer.get(op.inputs[0])
        return op is not None and op.kind == "Conv"
