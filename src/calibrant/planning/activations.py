"""Chooses the ranges of a group of quantizers, and for "auto" the transform or row scales that go with them.

Errors here are those that `algorithms.noise` estimates: mean squared, relative to the variance of the output of the
layers that read the tensor. So 10**-3.4 is 34 dB.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from calibrant.algorithms.noise import Consumer
from calibrant.algorithms.row_scaling import RowScaling, scale_rows
from calibrant.algorithms.smoothing import SharedTensor, Smoother, Smoothing
from calibrant.algorithms.tails import Profile
from calibrant.calibrators import MSE, Calibrator, MinMax, checked_range
from calibrant.numerics.transforms import ChannelTransform
from calibrant.planning.groups import Group, row_sample
from calibrant.planning.placement import ActivationQuantizer, PlacedLayer, Placement
from calibrant.planning.settings import AUTO
from calibrant.planning.target import Target
from calibrant.stats import ChannelStats, Statistics


@dataclass(frozen=True)
class _Price:
    """When a change is worth making. These trade latency for accuracy, and were chosen on the benchmark's models."""

    factor: float  # how many times smaller the error must get
    negligible: float = 0.0  # an error below this is left alone


_FOLDED = _Price(1.05)  # costs nothing at run time; the margin keeps noise in the estimate from deciding
_ADDED_OPERATOR = _Price(1.4, negligible=10**-5.0)
_ADDED_BESIDE_A_LIGHT_LAYER = _Price(2.5, negligible=10**-3.5)
_ROW_SCALES = _Price(2.0, negligible=10**-3.4)  # negligible for each layer that reads the tensor

# With fewer products than this for each element of the tensor, one more Mul shows in a convolution's time.
_LIGHT_LAYER = 128
# The share of the weights' rounding error that is left after GPTQ.
_WEIGHT_ERROR_AFTER_FEEDBACK = 0.5


@dataclass(frozen=True, eq=False)
class GroupSolution:
    """The ranges are those of the tensors after `transform` and `row_scaling`."""

    group: Group
    reason: str
    ranges: Mapping[ActivationQuantizer, tuple[float, float]] = field(default_factory=dict)
    transform: ChannelTransform | None = None
    row_scaling: RowScaling | None = None


def solve_group(placement: Placement, target: Target, stats: Statistics, group: Group) -> GroupSolution:
    free = [quantizer for quantizer in group.quantizers if not quantizer.fixed]
    samples = {quantizer: sample for quantizer in free if (sample := row_sample(placement, stats, quantizer))}
    if not samples or (not group.rescalable and _shares_its_grid(placement, free[0])):
        return _calibrated(stats, group, free)

    settings = free[0].settings
    weight_share = _WEIGHT_ERROR_AFTER_FEEDBACK if settings.error_feedback else 1.0
    tensors = [_modelled(placement, group, quantizer, sample) for quantizer, sample in samples.items()]
    smoother = Smoother(tensors, settings.clipping, weight_share, group.region.ceiling if group.region else math.inf)
    unchanged = smoother.unchanged()
    best = _best_smoothing(group, smoother, unchanged) if group.rescalable else unchanged

    if best.error > _ROW_SCALES.negligible * len(group.consumers) and _can_scale_rows(target, group):
        rows = _best_row_scaling(group, tensors[0], weight_share)
        if rows.error * _ROW_SCALES.factor < best.error:
            return _with_row_scales(group, rows, best.error)

    ranges = {quantizer: (choice.low, choice.high) for quantizer, choice in zip(samples, best.ranges, strict=True)}
    if best is unchanged:
        return GroupSolution(group, "auto: the range with the least output error", ranges)
    shift = best.shift.astype(np.float32) if best.shift.any() else None
    transform = ChannelTransform(best.gain.astype(np.float32), shift)
    return GroupSolution(group, _explain(group, unchanged, best), ranges, transform)


def _calibrated(stats: Statistics, group: Group, quantizers: list[ActivationQuantizer]) -> GroupSolution:
    """Ranges from each tensor's histogram alone."""
    ranges = {}
    reason = ""
    for quantizer in quantizers:
        method = _calibrator(quantizer)
        ranges[quantizer] = checked_range(method, stats[quantizer.range_from], quantizer.scheme, quantizer.range_from)
        reason = repr(method)
    return GroupSolution(group, reason, ranges)


def _calibrator(quantizer: ActivationQuantizer) -> Calibrator:
    if not quantizer.settings.is_auto:
        return quantizer.settings.method
    if quantizer.settings.clipping and quantizer.scheme.format.bits == 8:
        return MSE()
    return MinMax()


def _shares_its_grid(placement: Placement, quantizer: ActivationQuantizer) -> bool:
    """The other tensors' channels may be laid out differently, so this one's rows do not describe them."""
    return any(other.range_from == quantizer.range_from for other in placement.quantizers if other is not quantizer)


def _best_smoothing(group: Group, smoother: Smoother, unchanged: Smoothing) -> Smoothing:
    """No change, gains, or gains and shifts: each only if it pays for the operators that it adds."""
    channels = len(unchanged.gain)
    layers = [placed.layer for placed in group.layers]
    if any(not layer.is_linear and layer.size < _LIGHT_LAYER * channels for layer in layers):
        operator = _ADDED_BESIDE_A_LIGHT_LAYER
    else:
        operator = _ADDED_OPERATOR

    def is_worth_trying(current: Smoothing) -> bool:
        return group.folds or current.error > operator.negligible

    best = unchanged
    if is_worth_trying(best):
        scaled = smoother.best(shifted=False)
        factor = _FOLDED.factor if group.folds else operator.factor
        if scaled.error * factor < best.error:
            best = scaled

    if _can_shift(group) and is_worth_trying(best):
        shifted = smoother.best(shifted=True)
        if group.folds and all(placed.layer.takes_bias for placed in group.consumers):
            factor = _FOLDED.factor
        elif best is unchanged:
            factor = operator.factor**2  # an Add and a Mul
        else:
            factor = operator.factor
        if shifted.error * factor < best.error:
            best = shifted
    return best


def _can_shift(group: Group) -> bool:
    if group.region and not group.region.can_shift:
        return False
    # A convolution pads with zeros, which a shift would move.
    all_linear = all(placed.layer.is_linear for placed in group.consumers)
    return all_linear and all(placed.settings.shifting for placed in group.layers)


def _can_scale_rows(target: Target, group: Group) -> bool:
    if not target.scales_rows or len(group.quantizers) != 1 or not group.consumers:
        return False
    if len(group.consumers) != len(group.quantizers[0].consumers or ()):
        return False
    return all(
        placed.layer.is_linear and placed.settings.activations == AUTO and placed.settings.row_scaling
        for placed in group.consumers
    )


def _best_row_scaling(group: Group, tensor: SharedTensor, weight_share: float) -> RowScaling:
    plain = scale_rows(tensor, weight_share, smooth=False)
    if not group.rescalable:
        return plain
    smoothed = scale_rows(tensor, weight_share, smooth=True)
    price = _FOLDED if group.region else _ADDED_OPERATOR
    return smoothed if smoothed.error * price.factor < plain.error else plain


def _with_row_scales(group: Group, rows: RowScaling, static_error: float) -> GroupSolution:
    steps = "rows scaled at run time"
    transform = None
    if rows.strength:
        steps += f", channels at strength {rows.strength}"
        transform = ChannelTransform(rows.gain.astype(np.float32))
    reason = f"auto: {steps}; estimated {_decibels(static_error)} to {_decibels(rows.error)}"
    return GroupSolution(group, reason, {group.quantizers[0]: (rows.low, 1.0)}, transform, rows)


def _modelled(placement: Placement, group: Group, quantizer: ActivationQuantizer, sample: ChannelStats) -> SharedTensor:
    """A quantizer's tensor, and what its errors mean to the layers that read it."""
    profile = Profile.of(sample)
    view = placement.views[quantizer.tensor]
    consumers = []
    for placed in group.consumers:
        own_view = placed.layer.view
        if own_view and (own_view.tensor, own_view.axis) == (view.tensor, view.axis):
            consumers.append(_as_consumer(placement, placed, profile))
    if group.region and not group.region.is_closed:
        consumers.append(Consumer.unknown(profile))
    return SharedTensor(profile, quantizer.scheme, consumers)


def _as_consumer(placement: Placement, placed: PlacedLayer, profile: Profile) -> Consumer:
    assert placed.scheme
    lowest, highest = placed.scheme.bounds
    largest_code = (highest - lowest) // 2
    if placed in placement.tied_layers():
        return Consumer.of_head(placed.layer.matrix(), profile, largest_code)
    return Consumer.of(placed.layer.matrix(), profile, placed.layer.groups, largest_code)


def _explain(group: Group, unchanged: Smoothing, best: Smoothing) -> str:
    steps = "shifted and scaled" if best.shift.any() else "scaled"
    how = "folded into constants" if group.folds else "by added operators"
    before = _decibels(unchanged.error / len(unchanged.ranges))
    after = _decibels(best.error / len(best.ranges))
    return f"auto: channels {steps} at strength {best.strength}, {how}; estimated {before} to {after}"


def _decibels(error: float) -> str:
    return f"{-10 * math.log10(error + 1e-30):.0f} dB"
