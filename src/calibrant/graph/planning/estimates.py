"""`Estimates`: what the statistics say about how much each tensor matters, and how large it is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from calibrant.core.algorithms.sensitivity import TensorEstimate, combine_readings
from calibrant.core.network.layers import Layer
from calibrant.core.stats import ChannelStats, Statistics, View, row_samples, sensitivities


def tensor_key(tensor: str) -> str:
    """Names the readings for errors that all of a tensor's consumers see."""
    return f"tensor:{tensor}"


def input_key(layer: Layer) -> str:
    """Names the readings for errors that only this layer sees in its input."""
    return f"input:{layer.name}"


@dataclass(frozen=True, eq=False)
class Estimates:
    """A tensor has none if it lies in a subgraph, or if the statistics are of format version 1."""

    by_key: dict[str, TensorEstimate] = field(default_factory=dict)
    elements_per_sample: dict[str, float] = field(default_factory=dict)
    row_samples: Mapping[View, ChannelStats] = field(default_factory=dict)

    @classmethod
    def of(cls, stats: Statistics) -> Estimates:
        by_key = {key: combine_readings(readings) for key, readings in sensitivities(stats).items()}
        samples = sum(record.samples for record in stats.batches) or 1
        return cls(by_key, {tensor: seen.count / samples for tensor, seen in stats.items()}, row_samples(stats))

    def of_tensor(self, tensor: str) -> TensorEstimate | None:
        return self.by_key.get(tensor_key(tensor))

    def of_input(self, layer: Layer) -> TensorEstimate | None:
        return self.by_key.get(input_key(layer))

    def input_variance(self, layer: Layer) -> np.ndarray | None:
        """Of each channel. A run that gives the layer one row shows none, so the sampled rows then tell it."""
        given = self.of_input(layer)
        sample = self.row_samples.get(layer.view) if layer.view else None
        if given and not given.variance.any() and sample and sample.sampled > 1:
            return sample.rows().var(axis=0).reshape(layer.input_channels, -1).mean(axis=1)
        return given.variance if given else None

    def rows(self, layer: Layer) -> float:
        """How many times one sample uses the layer's matrix; 1 where nothing was observed."""
        if output := self.of_tensor(layer.output):
            return output.elements / layer.outputs
        return self.elements_per_sample.get(layer.input, layer.input_channels) / layer.input_channels

    def elements(self, tensor: str) -> float:
        estimate = self.of_tensor(tensor)
        return estimate.elements if estimate else self.elements_per_sample.get(tensor, 0.0)
