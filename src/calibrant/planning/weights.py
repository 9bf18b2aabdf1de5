"""Rounds one layer's weights, and settles its bias."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from calibrant.algorithms import low_bit
from calibrant.algorithms.bias import bias_correction, response
from calibrant.algorithms.feedback import blocks_of_sample, round_with_feedback
from calibrant.algorithms.pairing import PAIR_LIMIT, largest_pair, partners
from calibrant.numerics import Grid, Scheme
from calibrant.planning.layers import Layer
from calibrant.planning.placement import PlacedLayer, Placement
from calibrant.planning.plan import LayerPlan
from calibrant.stats import ChannelStats, GramStats

_LARGEST_BIAS_CODE = 2.0**30  # leaves the accumulator room for the products
_FEWEST_ROWS = 64


@dataclass
class Surroundings:
    """What was decided about a layer's input and output."""

    input_gain: np.ndarray | None = None
    input_shift: np.ndarray | None = None
    input_grid: Grid | None = None
    output_gain: np.ndarray | None = None
    output_shift: np.ndarray | None = None
    per_row: bool = False


def solve_layer(
    placement: Placement, placed: PlacedLayer, around: Surroundings, sample: ChannelStats | None
) -> LayerPlan:
    layer, scheme, settings = placed.layer, placed.scheme, placed.settings
    if scheme is None:
        return LayerPlan(layer.name, layer.op.kind, "float", placed.reason)
    matrix, bias = _rescaled(layer, around)
    usable = sample and sample.sampled >= _FEWEST_ROWS and settings.method == "auto"
    rows = _rescaled_rows(layer, around, sample) if sample and usable else None
    if _may_saturate(placement, placed) and not scheme.symmetric:
        scheme = replace(scheme, reduce_range=True)
    partner = partners(matrix.shape[1], layer.taps) if _may_saturate(placement, placed) and scheme.symmetric else None
    if partner is not None and layer.view is None:
        scheme, partner = replace(scheme, reduce_range=True), None
    floor = _smallest_scale(
        placement, placed, scheme, matrix, bias, None if around.per_row else around.input_grid, partner
    )
    steps = []
    if rows is not None and scheme.format.bits < 8 and settings.clipping and layer.groups == 1:
        grid = low_bit.clipped_grid(matrix, np.mean(rows**2, axis=0), scheme)
    else:
        grid = scheme.fit(matrix, floor)
    corrected = settings.bias_correction and (layer.takes_bias or bias is not None)
    if rows is not None and settings.error_feedback and _gains_from_feedback(placement, placed):
        centred = rows - rows.mean(axis=0) if corrected else rows
        codes = round_with_feedback(matrix, grid, blocks_of_sample(centred, layer.groups), partner)
        steps.append("error-feedback rounding")
    else:
        codes = grid.quantize(matrix)
        steps.append("nearest rounding")
    if rows is not None and corrected:
        correction = bias_correction(matrix, grid.dequantize(codes), rows.mean(axis=0), layer.groups)
        bias = correction if bias is None else bias + correction
        steps.append("bias correction")
    mode = "per-row" if around.per_row else placed.mode
    return LayerPlan(layer.name, layer.op.kind, mode, _reason(placed, steps), grid, codes, bias)


def solve_low_bit_layer(placed: PlacedLayer, gram: GramStats, gain: np.ndarray | None) -> LayerPlan:
    layer, settings = placed.layer, placed.settings
    assert placed.scheme
    grid, codes = low_bit.compress(
        layer.matrix(), gram, placed.scheme, gain, clipping=settings.clipping, feedback=settings.error_feedback
    )
    used = {"AWQ": gain is not None, "clipping search": settings.clipping, "GPTQ": settings.error_feedback}
    steps = [step for step, was_used in used.items() if was_used] or ["nearest rounding"]
    bias = layer.bias.read() if layer.bias else None
    return LayerPlan(layer.name, layer.op.kind, placed.mode, _reason(placed, steps), grid, codes, bias)


def _reason(placed: PlacedLayer, steps: list[str]) -> str:
    return "; ".join(filter(None, [placed.reason, ", ".join(steps)]))


def _per_column(layer: Layer, per_channel: np.ndarray) -> np.ndarray:
    return np.repeat(per_channel, layer.taps)


def _rescaled(layer: Layer, around: Surroundings) -> tuple[np.ndarray, np.ndarray | None]:
    matrix, bias = np.array(layer.matrix(), order="C"), layer.bias.read() if layer.bias else None
    if around.input_shift is not None:
        bias = response(matrix, around.input_shift) + (0 if bias is None else bias)
    if around.input_gain is not None:
        by_group = matrix.reshape(layer.groups, -1, matrix.shape[1])
        by_group /= _per_column(layer, around.input_gain).reshape(layer.groups, 1, -1)
    if around.output_shift is not None:
        bias = (0 if bias is None else bias) - around.output_shift
    if around.output_gain is not None:
        matrix *= around.output_gain[:, None]
        bias = None if bias is None else bias * around.output_gain
    return matrix, bias


def _rescaled_rows(layer: Layer, around: Surroundings, sample: ChannelStats) -> np.ndarray:
    rows = sample.rows()
    if around.input_shift is not None:
        rows -= around.input_shift
    if around.input_gain is not None:
        rows *= _per_column(layer, around.input_gain)
    return rows


def _gains_from_feedback(placement: Placement, placed: PlacedLayer) -> bool:
    assert placed.scheme
    number = placed.scheme.format
    return number.bits <= 8 and not number.is_float and not placement.shares_weight(placed)


def _may_saturate(placement: Placement, placed: PlacedLayer) -> bool:
    layer = placed.layer
    assert placed.scheme
    depthwise = layer.groups > 1 and layer.weight.shape[:2] == (layer.groups, 1)  # its kernel widens first
    return (
        placement.target.saturates
        and placed.mode in ("static", "dynamic")
        and placed.scheme.dtype == "int8"
        and placed.settings.reduce_range is None
        and not depthwise
    )


def _smallest_scale(
    placement: Placement,
    placed: PlacedLayer,
    scheme: Scheme,
    matrix: np.ndarray,
    bias: np.ndarray | None,
    input_grid: Grid | None,
    partner: np.ndarray | None,
) -> np.ndarray:
    """The weight scale below which a pair of products, or the bias, would overflow."""
    floor = np.full(len(matrix), placement.target.min_scales.get(scheme.dtype, 0.0))
    if partner is not None:
        floor = np.maximum(floor, largest_pair(matrix, partner) / (PAIR_LIMIT - 1))
    if placement.target.integer_bias and input_grid is not None:
        # The runtime may make an int32 of any constant bias; a channel of zeros needs a scale that keeps it exact too.
        floor = np.maximum(floor, 1e-30 / float(input_grid.scale))
        if bias is not None:
            floor = np.maximum(floor, np.abs(bias) / (float(input_grid.scale) * _LARGEST_BIAS_CODE))
    return floor if scheme.granularity == "channel" else floor.max()
