"""Describes a group's tensors and layers to the algorithms: their channels, and what errors in them cost.

Costs are those at the model's output where the statistics have an estimate. Elsewhere, a layer's own output stands in
for the model's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from calibrant.core.algorithms.noise import Consumer, channel_energy, relative_to_each_channel, rows_that_matter
from calibrant.core.algorithms.sampling import evenly_spaced_rows
from calibrant.core.algorithms.sensitivity import Sensitivity
from calibrant.core.algorithms.smoothing import SharedTensor
from calibrant.core.algorithms.tails import Profile
from calibrant.core.network.channels import useful_range
from calibrant.core.network.graph import Constant, Op
from calibrant.core.network.layers import Layer
from calibrant.core.numerics import Scheme
from calibrant.core.numerics.transforms import ChannelTransform
from calibrant.core.stats import ChannelStats
from calibrant.graph.planning.estimates import Estimates
from calibrant.graph.planning.groups import Group
from calibrant.graph.planning.placement import ActivationQuantizer, PlacedLayer, Placement

# The share of the weights' rounding error that is left after GPTQ.
_ERROR_AFTER_FEEDBACK = 0.5
# A few backward passes miss channels that are rarely in use, so the weights' own pattern gets this share of the say.
_PRIOR_SHARE = 0.25
_SAMPLED_TABLE_ROWS = 256


@dataclass(frozen=True)
class Modeller:
    placement: Placement
    estimates: Estimates

    def shared_tensor(self, group: Group, quantizer: ActivationQuantizer, sample: ChannelStats) -> SharedTensor:
        network = self.placement.network
        ceiling = network.ceiling(network.producer.get(quantizer.tensor)) or math.inf
        lowest, highest = self.useful_range(quantizer)
        profile = Profile.of(sample, lowest, min(highest, ceiling))
        channels = len(profile.mean)
        view = self.placement.views[quantizer.tensor]
        consumers = []
        own_errors = []  # for each layer, the cost of errors in the tensor relative to that layer's output
        for placed in group.consumers:
            layer = placed.layer
            if layer.view is None or (layer.view.tensor, layer.view.axis) != (view.tensor, view.axis):
                continue
            matrix = layer.matrix()
            energy = channel_energy(matrix, channels, layer.groups)
            output_power = energy @ profile.power + 1e-60
            own_errors.append(energy / output_power)
            if layer.groups == 1 and placed.scheme:
                consumers.append(self._consumer(placed, matrix, channels, output_power))

        if own_errors:
            prior = np.sum(own_errors, axis=0)
        elif self.sensitivity(quantizer):
            prior = np.ones(channels)  # the estimate tells which of its small channels matter
        else:
            prior = relative_to_each_channel(profile)
        return SharedTensor(
            profile,
            quantizer.scheme,
            self._per_channel(quantizer, profile, prior),
            consumers,
            ceiling if group.region else math.inf,
        )

    def sensitivity(self, quantizer: ActivationQuantizer) -> Sensitivity | None:
        """To the errors of this quantizer, if it was estimated."""
        layers = self.placement.layers
        if quantizer.consumers and all(name in layers for name in quantizer.consumers):
            parts = [self.estimates.of_input(layers[name].layer) for name in quantizer.consumers]
        else:
            parts = [self.estimates.of_tensor(quantizer.tensor)]
        found = [part.sensitivity for part in parts if part]
        if not found or len({len(sensitivity.per_channel) for sensitivity in found}) > 1:
            return None
        return reduce(add, found)

    def useful_range(self, quantizer: ActivationQuantizer) -> tuple[float, float]:
        if not quantizer.settings.clipping:
            return -math.inf, math.inf
        return useful_range(self.placement.network, quantizer.tensor)

    def follows_another(self, quantizer: ActivationQuantizer) -> bool:
        """Whether the quantizer's tensor is on the grid already, so that it rounds nothing."""
        return self.placement.quantizers.leader_of(quantizer) is not quantizer

    def weight_error(self, placed: PlacedLayer, scheme: Scheme, transform: ChannelTransform | None = None) -> float:
        """The cost of rounding a layer's weights, after a transform of its input was folded into them."""
        layer = placed.layer
        matrix = layer.matrix()
        variance = np.ones((layer.groups, layer.columns))  # of the input that each column meets
        given = self.estimates.input_variance(layer)
        if given is not None and len(given) == layer.input_channels:
            variance = np.repeat(given, layer.taps).reshape(layer.groups, -1)
        elif given is not None:
            variance *= given.mean()
        energy = channel_energy(matrix, variance.size, layer.groups)
        costs = self._output_sensitivity(layer, energy @ variance.ravel() + 1e-60)
        if transform:
            gains = ChannelTransform(transform.gain).repeated(layer.taps)
            matrix, _ = gains.fold_into_consumer(matrix, None, layer.groups)
            variance = variance * gains.gain.reshape(layer.groups, -1) ** 2

        if layer.groups == 1:
            rows, costs = rows_that_matter(matrix, costs)
        else:
            rows = matrix
            variance = np.repeat(variance, layer.outputs // layer.groups, axis=0)
        grid = scheme.fit(matrix if scheme.granularity == "tensor" else rows)
        errors = np.sum((grid.snap(rows) - rows) ** 2 * variance, axis=1)
        return float(costs @ errors) * self._share_left(placed)

    def table_error(self, table: Constant, gathers: Sequence[Op], scheme: Scheme) -> float:
        """The cost of rounding an embedding table."""
        rows = evenly_spaced_rows(table.read(), _SAMPLED_TABLE_ROWS)
        squared_error = float(np.mean((scheme.fit(rows).snap(rows) - rows) ** 2))
        outputs = [self.estimates.of_tensor(op.outputs[0]) for op in gathers]
        if any(outputs):
            return squared_error * sum(output.sensitivity.total for output in outputs if output)
        return squared_error * self.own_share / (float(np.mean(rows**2)) + 1e-60)

    @property
    def own_share(self) -> float:
        """How much of an error counts that is relative to one layer's output: the layers' errors are averaged."""
        return 1 / max(len(self.placement.layers), 1)

    def _per_channel(self, quantizer: ActivationQuantizer, profile: Profile, prior: np.ndarray) -> Sensitivity:
        measured = self.sensitivity(quantizer)
        if measured is None:
            return Sensitivity(prior * self.own_share)
        if self.follows_another(quantizer):
            return Sensitivity(np.zeros_like(prior))
        if len(measured.per_channel) != len(prior):
            return replace(measured, per_channel=measured.total * prior / (prior.sum() + 1e-60))
        # The prior is sized so that an error proportional to each channel costs the same under both.
        sized_prior = prior * (measured.per_channel @ profile.power) / (prior @ profile.power + 1e-60)
        blended = (1 - _PRIOR_SHARE) * measured.per_channel + _PRIOR_SHARE * sized_prior
        return Sensitivity(blended, measured.lower_amplification, measured.upper_amplification)

    def _consumer(self, placed: PlacedLayer, matrix: np.ndarray, channels: int, output_power: float) -> Consumer:
        assert placed.scheme
        lowest, highest = placed.scheme.bounds
        costs = self._output_sensitivity(placed.layer, output_power) * self._share_left(placed)
        return Consumer.of(matrix, channels, costs, (highest - lowest) // 2)

    def _output_sensitivity(self, layer: Layer, output_power: float) -> np.ndarray:
        """For each row of the layer's matrix."""
        output = self.estimates.of_tensor(layer.output)
        if output is None:
            return np.full(layer.outputs, self.own_share / output_power)
        if len(output.sensitivity.per_channel) == layer.outputs:
            return output.sensitivity.per_channel
        return np.full(layer.outputs, output.sensitivity.total / layer.outputs)

    @staticmethod
    def _share_left(placed: PlacedLayer) -> float:
        return _ERROR_AFTER_FEEDBACK if placed.settings.is_auto and placed.settings.error_feedback else 1.0
