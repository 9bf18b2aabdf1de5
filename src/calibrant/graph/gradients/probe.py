"""`Prober`: picks a few small samples from the data, and takes the readings of one backward pass on each."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from calibrant.core.algorithms.sensitivity import take_reading
from calibrant.core.network.channels import channel_view
from calibrant.core.network.graph import Network
from calibrant.core.network.layers import find_layers
from calibrant.core.stats import View
from calibrant.data import Batch, Feed, InputSpec
from calibrant.data.spec import batch_rows
from calibrant.errors import CalibrantError, warn
from calibrant.graph.gradients.backward import backward, is_float
from calibrant.graph.gradients.seeds import output_seeds
from calibrant.graph.planning.estimates import input_key, tensor_key

Trace = Callable[[Feed, str], Mapping[str, np.ndarray]]
"""Runs the float model, and gives every tensor of its main graph."""

# More probed batches make a steadier estimate, at about four runs of a sample each.
_BATCHES = 16
_BATCHES_OF_A_LARGE_MODEL = 6
_LARGE_MODEL = 40_000_000  # weights
# A sample with many values steadies an estimate by itself. All probes together need no more activations than this.
_ENOUGH_ACTIVATIONS = 400_000_000
_FEWEST_BATCHES = 4
_SHARED_BYTES = 256 << 20  # for the probes that run side by side

# All of a probe's activations are in memory at once, so it is kept to about one photo or one paragraph.
_MOST_TOKENS = 128
_MOST_VALUES = 64_000


class Prober:
    def __init__(
        self, network: Network, metadata: Mapping[str, str], inputs: Sequence[InputSpec], tensors: Collection[str]
    ) -> None:
        """It takes readings for these tensors, and for those around every layer and embedding table."""
        self._network = network
        self._metadata = metadata
        self._inputs = inputs
        self._layers = {layer.name: layer for layer in find_layers(network)}
        views = {name: channel_view(network, self._layers, name) for name in tensors}
        self._axes = {name: view.axis if view else None for name, view in views.items()}
        for op in network.ops:
            if op.kind == "Gather" and op.input(0) in network.constants:
                self._axes.setdefault(op.outputs[0], None)
        for layer in self._layers.values():
            self._axes[layer.output] = layer.view.axis if layer.view else None

    @property
    def count(self) -> int:
        """The number of batches to probe."""
        most = _BATCHES_OF_A_LARGE_MODEL if self._network.weight_count > _LARGE_MODEL else _BATCHES
        return max(min(_ENOUGH_ACTIVATIONS // self._activations, most), _FEWEST_BATCHES)

    @property
    def threads(self) -> int:
        """How many probes may run at once. Each holds its activations, and copies of the largest weight."""
        largest_weight = max((constant.size for constant in self._network.constants.values()), default=0)
        return max(_SHARED_BYTES // (4 * (self._activations + 2 * largest_weight)), 1)

    @cached_property
    def _activations(self) -> int:
        """The values in all tensors of one sample, as far as the model fixes their sizes."""
        shapes = (self._network.shapes.get(name, ()) for name in self._network.floats)
        return 1 + sum(math.prod(size or 1 for size in shape) for shape in shapes)

    def sample_of(self, batch: Batch) -> Batch:
        """The part of a batch that is probed."""
        return batch if batch.passage else Batch(batch.record, _start_of(batch.feed, self._inputs))

    def readings(self, sample: Batch, trace: Trace) -> dict[str, np.ndarray]:
        """By the keys that `planning.estimates` looks up."""
        feed = sample.feed
        try:
            values = trace(feed, sample.record.origin)
        except CalibrantError:
            warn(
                "The model fails on a part of a batch although its axes are free, so sensitivity was not estimated, "
                "and each layer is judged by its own error. Export it with the sizes that it needs."
            )
            return {}
        return dict(self._read(feed, values, batch_rows(feed), np.random.default_rng(sample.record.digest)))

    def _read(
        self, feed: Feed, values: Mapping[str, np.ndarray], samples: int, random: np.random.Generator
    ) -> Iterator[tuple[str, np.ndarray]]:
        seeds = output_seeds(self._network, self._metadata, feed, values, random)
        for tensor, consumer, gradient in backward(self._network, values, seeds, random):
            layer = self._layers.get(consumer.name) if consumer else None
            if layer is not None and layer.input == tensor:
                key = input_key(layer)
                axis = layer.view.axis if layer.view else None
            elif consumer is None and tensor in self._axes:
                key = tensor_key(tensor)
                axis = self._axes[tensor]
            else:
                continue
            if is_float(values[tensor]) and gradient.size:
                with np.errstate(all="ignore"):
                    yield key, take_reading(_by_channel(values[tensor], axis), _by_channel(gradient, axis), samples)


def _by_channel(array: np.ndarray, axis: int | None) -> np.ndarray:
    array = np.ascontiguousarray(array, np.float32)
    if axis is None or array.ndim < 2:
        return array.reshape(1, 1, -1)
    return View("", axis).by_channel(array)


def _start_of(feed: Feed, inputs: Sequence[InputSpec]) -> Feed:
    """The first samples of a batch, and the start of each, as far as the model leaves those axes free."""
    spec = next((spec for spec in inputs if spec.name == "input_ids"), inputs[0])
    first = feed[spec.name]
    if spec.shape is None or first.ndim == 0:
        return feed
    most = _MOST_TOKENS if first.dtype.kind in "iu" and first.ndim == 2 else _MOST_VALUES
    count = len(first) if spec.fixed(0) else max(most // max(first[0].size, 1), 1)
    length = most if first.ndim == 2 and not spec.fixed(1) else None

    start = dict(feed)
    for other in inputs:
        array = feed[other.name]
        if array.shape[:1] == first.shape[:1] and not other.fixed(0):
            array = array[:count]
        if feed[other.name].shape == first.shape and length and not other.fixed(1):
            array = array[:, :length]
        start[other.name] = np.array(array, order="C")
    return start
