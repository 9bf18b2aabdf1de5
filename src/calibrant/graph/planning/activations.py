"""The options for a group of quantizers: its ranges as they are, with a transform, or with a scale for each row."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from calibrant.core.algorithms.mixed_precision import decibels
from calibrant.core.algorithms.noise import RangeChoice, choose_range_from_histogram
from calibrant.core.algorithms.row_scaling import RowScaling, scale_rows
from calibrant.core.algorithms.sensitivity import Sensitivity
from calibrant.core.algorithms.smoothing import SharedTensor, Smoother, Smoothing
from calibrant.core.calibrators import MinMax, checked_range
from calibrant.core.numerics.transforms import ChannelTransform
from calibrant.core.recipes.settings import AUTO
from calibrant.core.stats import ActivationStats, Statistics
from calibrant.graph.planning.costs import Clock
from calibrant.graph.planning.groups import Group, row_sample
from calibrant.graph.planning.modelling import Modeller
from calibrant.graph.planning.placement import ActivationQuantizer
from calibrant.graph.planning.target import Target

# A transform that costs no time must still beat the estimate's own noise by this factor.
_MARGIN = 1.05


@dataclass(frozen=True, eq=False)
class RangeOption:
    """One way to quantize a group. The ranges are those after `transform` and `row_scaling`."""

    reason: str
    ranges: Sequence[RangeChoice] = field(default_factory=tuple)  # for each of the group's quantizers
    transform: ChannelTransform | None = None
    row_scaling: RowScaling | None = None
    added_weight_error: float = 0.0  # what the transform changes in the rounding of the consumers' weights
    time: float = 0.0  # of the operators that it adds

    @property
    def error(self) -> float:
        return sum(choice.error for choice in self.ranges) + self.added_weight_error


def options_for(group: Group, modeller: Modeller, target: Target, stats: Statistics, clock: Clock) -> list[RangeOption]:
    samples = [row_sample(modeller.placement, stats, quantizer) for quantizer in group.quantizers]
    first = group.quantizers[0]
    if not all(samples) or first.fixed or not (group.rescalable or _rows_describe_its_grid(modeller, first)):
        return [_from_histograms(group, modeller, stats)]

    tensors = [
        modeller.shared_tensor(group, quantizer, sample)
        for quantizer, sample in zip(group.quantizers, samples, strict=True)
        if sample
    ]
    smoother = Smoother(tensors, first.settings.clipping, group.region.ceiling if group.region else math.inf)
    plain = smoother.unchanged()
    options = [RangeOption("auto: the range with the least output error", plain.ranges)]
    if group.rescalable:
        options += _smoothed(group, smoother, plain, clock)
    if _can_scale_rows(target, group):
        at_run_time = list(_row_scaled(group, tensors[0], plain, clock))
        if not tensors[0].profile.carries_over:
            return [replace(each, reason=f"{each.reason}; no fixed range carries over") for each in at_run_time]
        options += at_run_time
    return options


def cheapest(options: Sequence[RangeOption], price_of_time: float) -> RangeOption:
    """The option with the least error, counting each share of the model's time as `price_of_time`."""
    return min(options, key=lambda option: option.error + price_of_time * option.time)


def _rows_describe_its_grid(modeller: Modeller, quantizer: ActivationQuantizer) -> bool:
    """A grid that other tensors take too, or that is taken from one, needs to know how its errors reach the output."""
    is_shared = modeller.placement.quantizers.is_shared(quantizer)
    only_leads = quantizer.serves_all and quantizer.range_from == quantizer.tensor
    is_channels_last = any(placed.layer.op.channels_last for placed in modeller.placement.layers.values())
    passes_values_on = only_leads and (is_channels_last or modeller.placement.views[quantizer.tensor].axis == 1)
    return not is_shared or (passes_values_on and modeller.sensitivity(quantizer) is not None)


def _from_histograms(group: Group, modeller: Modeller, stats: Statistics) -> RangeOption:
    ranges = []
    for quantizer in group.quantizers:
        if quantizer.fixed or modeller.follows_another(quantizer):
            ranges.append(RangeChoice(0.0, 0.0, 0.0))  # its grid comes from elsewhere
        else:
            ranges.append(_from_histogram(quantizer, modeller, stats[quantizer.range_from]))
    settings = group.quantizers[0].settings
    return RangeOption("auto: the range from its histogram" if settings.is_auto else repr(settings.method), ranges)


def _from_histogram(quantizer: ActivationQuantizer, modeller: Modeller, seen: ActivationStats) -> RangeChoice:
    settings = quantizer.settings
    scheme = quantizer.scheme
    values, counts = np.array(seen.without_masks().histogram).T
    sensitivity = modeller.sensitivity(quantizer) or Sensitivity(
        np.array([modeller.own_share / (seen.variance() + 1e-60)])
    )
    if settings.is_auto and settings.clipping and scheme.format.bits == 8 and not scheme.format.is_float:
        values = np.clip(values, *modeller.useful_range(quantizer))
        return choose_range_from_histogram(values, counts, sensitivity, scheme)

    method = MinMax() if settings.is_auto else settings.method
    low, high = checked_range(method, seen, scheme, quantizer.range_from)
    squared_errors = (scheme.grid(low, high).snap(values) - values) ** 2
    return RangeChoice(low, high, sensitivity.total * float(squared_errors @ counts / counts.sum()))


def _smoothed(group: Group, smoother: Smoother, plain: Smoothing, clock: Clock) -> Iterator[RangeOption]:
    scaled = smoother.best()
    if scaled.error * _MARGIN >= plain.error:
        return
    how = "folded into constants" if group.folds else "by added operators"
    yield RangeOption(
        f"auto: channels scaled at strength {scaled.strength}, {how}; {_estimated(plain.error, scaled.error)}",
        scaled.ranges,
        ChannelTransform(scaled.gain.astype(np.float32)),
        added_weight_error=scaled.weight_error - plain.weight_error,
        time=0.0 if group.folds else _time_of_an_operator(group, clock),
    )


def _row_scaled(group: Group, tensor: SharedTensor, plain: Smoothing, clock: Clock) -> Iterator[RangeOption]:
    one_operator = _time_of_an_operator(group, clock)
    for smooth in (False, True) if group.rescalable else (False,):
        rows = scale_rows(tensor, smooth)
        operators = 3 if rows.by_magnitude else 2
        if smooth and not group.folds:
            operators += 1
        steps = (
            f"rows scaled at run time, channels at strength {rows.strength}" if smooth else "rows scaled at run time"
        )
        yield RangeOption(
            f"auto: {steps}; {_estimated(plain.error, rows.activation_error + rows.weight_error)}",
            [RangeChoice(rows.low, 1.0, rows.activation_error)],
            ChannelTransform(rows.gain.astype(np.float32)) if smooth else None,
            rows,
            added_weight_error=rows.weight_error - plain.weight_error,
            time=operators * one_operator + sum(clock.pass_over_output(placed.layer) for placed in group.consumers),
        )


def _time_of_an_operator(group: Group, clock: Clock) -> float:
    if group.consumers:
        return clock.pass_over_input(group.consumers[0].layer)
    return clock.pass_over_output(group.layers[0].layer)


def _can_scale_rows(target: Target, group: Group) -> bool:
    if not target.auto.scales_rows or len(group.quantizers) != 1 or not group.consumers:
        return False
    if {placed.name for placed in group.consumers} != set(group.quantizers[0].consumers or ()):
        return False
    return all(
        placed.layer.is_linear and placed.settings.activations == AUTO and placed.settings.row_scaling
        for placed in group.consumers
    )


def _estimated(before: float, after: float) -> str:
    return f"estimated {decibels(before):.0f} to {decibels(after):.0f} dB"
