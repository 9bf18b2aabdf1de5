"""Sums what GPTQ needs from the input of a group of layers: X'X, and X'E for the error E of the layers before."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from calibrant.core.network.graph import Network
from calibrant.core.network.layers import Layer
from calibrant.core.numerics.arrays import Array, product
from calibrant.core.stats import GramStats, InputRows
from calibrant.flow.spill import Live
from calibrant.support.parallel import parallel_map

_VALUES_AT_ONCE = 1 << 24  # more make faster products, and take more memory
_MASSIVE = 6  # times the median norm of a batch's rows


class Pair(NamedTuple):
    """One batch's live values in the float model, and in the one quantized so far."""

    exact: Live
    rounded: Live

    def rows_and_errors(self, tensor: str) -> tuple[np.ndarray, np.ndarray]:
        """A tensor's rows in the quantized model, and what they lack of the float model's."""
        rounded = self.rounded[tensor]
        exact = self.exact.get(tensor)
        rows = rounded.reshape(-1, rounded.shape[-1])
        if exact is None or exact.shape != rounded.shape:  # the models took different paths
            return rows, np.zeros_like(rows)
        return rows, exact.reshape(rows.shape) - rows

    def residual_errors(self, tensor: str) -> np.ndarray:
        """What a residual stream's rows lack of the float model's. The next norm divides a massive row's error."""
        rows, errors = self.rows_and_errors(tensor)
        return errors * massive_row_factors(rows) ** 2


def massive_row_factors(rows: np.ndarray) -> np.ndarray:
    """For each row, the factor that brings it down to a few times the median's norm, or 1. The shape is (rows, 1).

    A text's first token can be a thousand times as large as the rest (Sun et al. 2024, "Massive Activations in Large
    Language Models"). Only its direction matters to later layers, yet by its size it would decide a layer's solution.
    """
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    largest = _MASSIVE * np.median(norms) if len(rows) else 0
    return largest / np.maximum(norms, largest) if 0 < largest < np.inf else np.ones_like(norms)


class GroupInput:
    """The input that some layers share, in all batches that reach them.

    Args:
        network: The model.
        layers: The group.
        pairs: The batches.
        place: Puts an array where the sums are to be made.
        has_massive_rows: The rows are a language model's tokens, and are scaled by `massive_row_factors`.
    """

    def __init__(
        self,
        network: Network,
        layers: Sequence[Layer],
        pairs: Sequence[Pair],
        place: Callable[[np.ndarray], Array] = np.asarray,
        has_massive_rows: bool = False,
    ) -> None:
        self._layer = layer = layers[0]
        self._pairs = [pair for pair in pairs if layer.input in pair.rounded]
        self._place = place
        self._has_massive_rows = has_massive_rows
        is_alone = len(layers) == 1
        self._skip = _skip_connection(network, layer, self._pairs) if is_alone else None
        # Behind a layer that narrows, the error has fewer columns to multiply.
        narrows = is_alone and layer.outputs <= (layer.columns if self._skip else layer.columns / 2)
        self._matrix = place(layer.matrix()) if narrows else None

    def gram(self) -> GramStats | None:
        """None if no batch gives it a finite row."""
        if not self._pairs:
            return None
        total = GramStats.of_chunks(InputRows.joined(parallel_map(self.rows, chunk)) for chunk in self._chunks())
        return total if total.count else None

    def rows(self, pair: Pair) -> InputRows:
        """Those of one batch that reaches the layers."""
        arrays: list[Array] = [
            *pair.rows_and_errors(self._layer.input),
            pair.residual_errors(self._skip) if self._skip else None,
        ]
        if self._has_massive_rows and (factors := massive_row_factors(arrays[0])).min(initial=1) < 1:
            arrays = [None if each is None else each * factors for each in arrays]
        rows, error, skip_error = InputRows(*(None if each is None else self._place(each) for each in arrays))
        if self._matrix is None:
            return InputRows(rows, error, skip_error)
        output_error = product(error, self._matrix.T)
        return InputRows(rows, None, output_error if skip_error is None else output_error + skip_error)

    def row_count(self, pair: Pair) -> int:
        return pair.rounded[self._layer.input].size // self._layer.columns

    def _chunks(self) -> Iterator[Sequence[Pair]]:
        chunk: list[Pair] = []
        values = 0
        for pair in self._pairs:
            chunk.append(pair)
            values += self.row_count(pair) * self._layer.columns
            if values >= _VALUES_AT_ONCE:
                yield chunk
                chunk, values = [], 0
        if chunk:
            yield chunk


def _skip_connection(network: Network, layer: Layer, pairs: Sequence[Pair]) -> str | None:
    """The tensor that the layer's output is added to, if it is live and has a row for each row of that output."""
    output = layer.output
    consumer = network.only_consumer(output)
    while consumer and consumer.kind == "Reshape":
        output = consumer.outputs[0]
        consumer = network.only_consumer(output)
    if consumer is None or consumer.kind != "Add":
        return None

    def matches_output(name: str, live: Live) -> bool:
        if name not in live:
            return False
        values = live[name]
        row_count = live[layer.input].size // layer.columns
        return values.shape[-1:] == (layer.outputs,) and values.size == row_count * layer.outputs

    for name in consumer.inputs:
        if name != output and all(matches_output(name, pair.rounded) for pair in pairs):
            return name
    return None
