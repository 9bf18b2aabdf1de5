"""`Clock`: a rough model of latency, as shares of the time of the whole model on integer kernels.

It counts operations rather than measuring, so that a plan does not depend on the machine that made it.
"""

from __future__ import annotations

from collections.abc import Iterable

from calibrant.core.network.layers import Layer
from calibrant.graph.planning.estimates import Estimates

# In float multiply-adds. An integer one takes from a third (with VNNI) to nine tenths of that.
_INTEGER_PRODUCT = 0.5
_PASS = 12.0  # one operator that reads and writes an element
_PASSES_AROUND_A_LAYER = 2  # over its input and output: quantizers, biases, activations and the like
_PASSES_TO_LEAVE_A_CHAIN = 2.5  # DQ or Q, a transposition, and the reordering that some float kernels need
# A row that comes alone waits for every weight to be read, and for every operator to be called. It costs as much as
# this many rows that come together. A higher figure spares a decoder's steps, and widens its encoder instead.
_ROW_ALONE = 8.0


class Clock:
    def __init__(self, layers: Iterable[Layer], estimates: Estimates) -> None:
        self._estimates = estimates
        self._total = 1.0
        for layer in layers:
            self._total += _INTEGER_PRODUCT * self._products(layer)
            self._total += _PASSES_AROUND_A_LAYER * _PASS * self._elements(layer)

    def pass_over(self, tensor: str) -> float:
        return _PASS * self._estimates.elements(tensor) / self._total

    def pass_over_input(self, layer: Layer) -> float:
        return _PASS * self._rows(layer) * layer.input_channels / self._total

    def pass_over_output(self, layer: Layer) -> float:
        return _PASS * self._rows(layer) * layer.outputs / self._total

    def leaving_integers(self, layer: Layer) -> float:
        """The time that a layer adds by computing in float. A convolution also breaks a chain, and its layout."""
        conversions = _PASSES_TO_LEAVE_A_CHAIN * _PASS * self._elements(layer) if layer.op.kind == "Conv" else 0.0
        return ((1 - _INTEGER_PRODUCT) * self._products(layer) + conversions) / self._total

    def _products(self, layer: Layer) -> float:
        return self._rows(layer) * layer.size

    def _elements(self, layer: Layer) -> float:
        return self._rows(layer) * (layer.input_channels + layer.outputs)

    def _rows(self, layer: Layer) -> float:
        return self._estimates.rows(layer) * (_ROW_ALONE if layer.op.is_stepwise else 1.0)
