"""`Placement`: which weights and tensors get a quantizer, before any range is known."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from calibrant.core.network.graph import Network, Op
from calibrant.core.network.layers import Layer, OperatorInput
from calibrant.core.numerics import Scheme
from calibrant.core.recipes.settings import Settings
from calibrant.core.stats import View
from calibrant.graph.planning.entries import EdgeTypes, Mode


class Defect(Enum):
    """Why a tensor has no usable range. The value completes a sentence about it."""

    BAD_WEIGHT = "holds NaN, infinity or mask values"
    BAD_BIAS = "has a bias with NaN, infinity or mask values"
    UNOBSERVED = "was never observed"
    MASKED = "holds mask values or infinity"
    MEANINGFUL_NAN = "holds NaN that the model looks for"
    ALWAYS_ZERO = "was always zero"


class FixedGrid(NamedTuple):
    """A scale and zero point that the target prescribes."""

    scale: float
    zero_point: int


@dataclass(frozen=True, eq=False)
class PlacedLayer:
    """A layer, with how it is to compute. A float one has no scheme."""

    layer: Layer
    settings: Settings
    mode: Mode
    reason: str = ""
    scheme: Scheme | None = None
    widened: bool = False  # Calibrant moved it to float, so its weights may still be rescaled
    exact_input: bool = False  # Calibrant gave it a float input, because rounding that input costs too much

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def may_change(self) -> bool:
        """Whether a transform may be folded into its weights."""
        return self.scheme is not None or self.widened


@dataclass(frozen=True, eq=False)
class ActivationQuantizer:
    """Rounds a tensor on its way to some of its consumers."""

    tensor: str
    scheme: Scheme
    settings: Settings
    consumers: tuple[str, ...] | None  # the operators that read it quantized; None for all, the model's outputs too
    range_from: str  # the tensor whose range it takes: itself, or one that it must share a grid with
    fixed: FixedGrid | None = None

    @property
    def serves_all(self) -> bool:
        return self.consumers is None

    def feeds(self, op: Op) -> bool:
        return self.consumers is None or op.name in self.consumers


class Operand(NamedTuple):
    """A constant that is quantized, and is neither a layer's weight nor its bias."""

    slot: OperatorInput
    scheme: Scheme


class Quantizers:
    """A set of activation quantizers, of which a tensor has at most one in each number format."""

    def __init__(self, quantizers: Iterable[ActivationQuantizer] = (), operands: Iterable[Operand] = ()) -> None:
        self.operands = tuple(operands)
        self._in_order = tuple(quantizers)
        self._by_tensor: dict[str, list[ActivationQuantizer]] = {}
        for quantizer in self._in_order:
            self._by_tensor.setdefault(quantizer.tensor, []).append(quantizer)

    def __iter__(self) -> Iterator[ActivationQuantizer]:
        return iter(self._in_order)

    def __len__(self) -> int:
        return len(self._in_order)

    def on(self, tensor: str) -> list[ActivationQuantizer]:
        return list(self._by_tensor.get(tensor, ()))

    def in_format(self, tensor: str, dtype: str) -> ActivationQuantizer | None:
        return next((quantizer for quantizer in self.on(tensor) if quantizer.scheme.dtype == dtype), None)

    def for_all(self, tensor: str) -> ActivationQuantizer | None:
        """The quantizer that serves every consumer of a tensor."""
        return next((quantizer for quantizer in self.on(tensor) if quantizer.serves_all), None)

    def leader_of(self, quantizer: ActivationQuantizer) -> ActivationQuantizer:
        """The quantizer whose range this one takes, which is itself unless it must share a grid."""
        leader = self.in_format(quantizer.range_from, quantizer.scheme.dtype)
        if leader is None or leader.fixed or leader.range_from != quantizer.range_from:
            return quantizer
        return leader

    def is_shared(self, quantizer: ActivationQuantizer) -> bool:
        """Whether another quantizer takes its range from the same tensor."""
        return any(other.range_from == quantizer.range_from for other in self if other is not quantizer)

    def feeding(self, op: Op, tensor: str) -> ActivationQuantizer | None:
        """The quantizer that an operator reads a tensor through: its own if it has one, else the one for all."""
        for quantizer in self.on(tensor):
            if not quantizer.serves_all and quantizer.feeds(op):
                return quantizer
        return self.for_all(tensor)


class FloatOperator(NamedTuple):
    """A weighted operator that is no layer, and so stays float."""

    op: Op
    reason: str


@dataclass(frozen=True, eq=False)
class Placement:
    """A target's placement function gets one with only its layers, and answers with the quantizers."""

    network: Network
    defaults: Settings
    settings: Mapping[str, Settings]  # by operator name
    defects: Mapping[str, Defect]  # by tensor name
    layers: Mapping[str, PlacedLayer]  # by operator name
    ruled: frozenset[str]  # the operators whose precision a rule of the user's sets
    edges: EdgeTypes
    quantizers: Quantizers = field(default_factory=Quantizers)
    views: Mapping[str, View] = field(default_factory=dict)  # of the quantized tensors whose channel axis is certain
    tables: Mapping[str, tuple[Op, ...]] = field(default_factory=dict)  # embedding tables, and their Gathers
    narrow_tables: Mapping[str, Scheme] = field(default_factory=dict)  # those of them that get 4 bits
    left_float: tuple[FloatOperator, ...] = ()

    def shares_weight(self, placed: PlacedLayer) -> bool:
        """A weight that several layers use is stored once, so it cannot be tuned to one of them."""
        users = [op for op in self.network.consumers[placed.layer.weight_name] if op.name in self.layers]
        return len(users) > 1

    def tied_layer(self, table: str) -> PlacedLayer | None:
        """The quantized layer whose matrix is this embedding table."""
        for placed in self.layers.values():
            layer = placed.layer
            is_the_table = layer.weight_name == table and layer.axis == 0
            is_its_transpose = layer.weight.transposed and layer.weight.derived_from == table and layer.axis == 1
            if placed.scheme and layer.is_linear and (is_the_table or is_its_transpose):
                return placed
        return None

    def tied_layers(self) -> list[PlacedLayer]:
        return [placed for placed in map(self.tied_layer, self.tables) if placed]
