"""`Draft`: the quantizers that a strategy has placed so far."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from calibrant.core.network.graph import Op
from calibrant.core.numerics import Scheme
from calibrant.core.recipes.settings import Settings
from calibrant.graph.planning.entries import Mode
from calibrant.graph.planning.placement import ActivationQuantizer, Operand, Placement, Quantizers
from calibrant.graph.planning.schemes import activation_scheme
from calibrant.graph.planning.target import Target


class Draft(Quantizers):
    """The quantizers that a strategy has placed so far. `finished` gives the result."""

    def __init__(self) -> None:
        super().__init__()
        self._placed: dict[str, dict[str, ActivationQuantizer]] = {}  # by tensor, then by number format
        self._order: list[tuple[str, str]] = []
        self._operands: list[Operand] = []

    def on(self, tensor: str) -> list[ActivationQuantizer]:
        return list(self._placed.get(tensor, {}).values())

    def add(self, tensor: str, scheme: Scheme, settings: Settings, consumer: Op | None = None) -> ActivationQuantizer:
        """Quantize a tensor for one more consumer, or for all of them."""
        quantizer = self.add_unused(tensor, scheme, settings)
        if consumer is None:
            return self.change(quantizer, consumers=None)
        if quantizer.feeds(consumer):
            return quantizer
        return self.change(quantizer, consumers=(*(quantizer.consumers or ()), consumer.name))

    def add_unused(self, tensor: str, scheme: Scheme, settings: Settings) -> ActivationQuantizer:
        """The tensor's quantizer in this format. A new one has no consumer yet."""
        by_format = self._placed.setdefault(tensor, {})
        if scheme.dtype not in by_format:
            by_format[scheme.dtype] = ActivationQuantizer(tensor, scheme, settings, consumers=(), range_from=tensor)
            self._order.append((tensor, scheme.dtype))
        return by_format[scheme.dtype]

    def add_layer_inputs(self, placement: Placement, target: Target) -> None:
        """Quantize the input of each static layer, for that layer."""
        for placed in placement.layers.values():
            if placed.mode is Mode.STATIC:
                scheme = activation_scheme(placed.settings, target)
                assert scheme
                self.add(placed.layer.input, scheme, placed.settings, placed.layer.op)

    def add_operand(self, operand: Operand) -> None:
        self._operands.append(operand)

    def change(self, quantizer: ActivationQuantizer, **changes: Any) -> ActivationQuantizer:
        changed = replace(quantizer, **changes)
        self._placed[quantizer.tensor][quantizer.scheme.dtype] = changed
        return changed

    def finished(self) -> Quantizers:
        return Quantizers((self._placed[tensor][dtype] for tensor, dtype in self._order), self._operands)
