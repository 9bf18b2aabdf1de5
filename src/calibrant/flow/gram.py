"""Sums what GPTQ needs from the input of a group of layers: X'X, and X'E for the error E of the layers before."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from calibrant.core.network.graph import Network
from calibrant.core.network.layers import Layer
from calibrant.core.stats import GramStats
from calibrant.flow.spill import Live
from calibrant.support.parallel import parallel_map

_PARTS = 2  # summed side by side; fixed, so that the result does not depend on the number of cores
_ROWS_AT_ONCE = 2560  # more make faster products, and take more memory


class Pair(NamedTuple):
    """One batch's live values in the float model, and in the one quantized so far."""

    exact: Live
    rounded: Live


def input_gram(network: Network, layers: Sequence[Layer], pairs: Sequence[Pair]) -> GramStats | None:
    """The Gram matrix of the input that the layers share, or None if no batch gives it a finite row."""
    layer = layers[0]
    pairs = [pair for pair in pairs if layer.input in pair.rounded]
    if not pairs:
        return None
    is_alone = len(layers) == 1
    skip = _skip_connection(network, layer, pairs) if is_alone else None
    # Behind a layer that narrows, the error has fewer columns to multiply.
    narrows = is_alone and layer.outputs <= (layer.columns if skip else layer.columns / 2)
    matrix = layer.matrix() if narrows else None

    def gram_of(chunk: Sequence[Pair]) -> GramStats:
        rows, errors = zip(*(_rows_and_errors(pair, layer.input) for pair in chunk), strict=True)
        input_error = np.concatenate(errors)
        skip_error = np.concatenate([_rows_and_errors(pair, skip)[1] for pair in chunk]) if skip else None
        if matrix is None:
            return GramStats.of(np.concatenate(rows), input_error, skip_error)
        output_error = input_error @ matrix.T
        if skip_error is not None:
            output_error += skip_error
        return GramStats.of(np.concatenate(rows), None, output_error)

    def sum_of(part: Sequence[Pair]) -> GramStats:
        return _total(map(gram_of, _chunks(part, layer)))

    parts = [pairs[start::_PARTS] for start in range(min(_PARTS, len(pairs)))]
    total = _total(parallel_map(sum_of, parts))
    return total if total.count else None


def _total(gram: Iterable[GramStats]) -> GramStats:
    return reduce(add, gram)


def _chunks(pairs: Sequence[Pair], layer: Layer) -> Iterator[Sequence[Pair]]:
    values_per_batch = max(pairs[0].rounded[layer.input].size, 1)
    length = max(_ROWS_AT_ONCE * layer.columns // values_per_batch, 1)
    for start in range(0, len(pairs), length):
        yield pairs[start : start + length]


def _rows_and_errors(pair: Pair, tensor: str) -> tuple[np.ndarray, np.ndarray]:
    """A tensor's rows in the quantized model, and what they lack of the float model's."""
    rounded = pair.rounded[tensor]
    exact = pair.exact.get(tensor)
    rows = rounded.reshape(-1, rounded.shape[-1])
    if exact is None or exact.shape != rounded.shape:  # the models took different paths
        return rows, np.zeros_like(rows)
    return rows, exact.reshape(rows.shape) - rows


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
