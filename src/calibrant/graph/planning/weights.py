"""Rounds a layer's weights, and settles its bias: from a sample of its input's rows, or from their Gram matrix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibrant.core.algorithms.bias import bias_correction
from calibrant.core.algorithms.gains import awq_gain
from calibrant.core.algorithms.gptq import factors_of_sample, round_with_feedback
from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.algorithms.low_bit import clipped_grid, round_low_bit
from calibrant.core.algorithms.pairing import PAIR_LIMIT, largest_pair, partners
from calibrant.core.network.layers import Layer
from calibrant.core.numerics import Grid, Scheme
from calibrant.core.numerics.transforms import ChannelTransform
from calibrant.core.stats import ChannelStats, GramStats
from calibrant.graph.planning.entries import LayerPlan, Mode
from calibrant.graph.planning.placement import PlacedLayer
from calibrant.graph.planning.target import Target

# With fewer rows, rounding would fit the sample rather than the data.
_FEWEST_ROWS = 64
_FEWEST_ROWS_FOR_A_MEAN = 16  # which is all that the bias needs
# The product of an input's scale and a weight's must stay well clear of float32's underflow.
_SMALLEST_BIAS_SCALE = 1e-30


@dataclass(frozen=True, eq=False)
class LayerContext:
    """What was decided about a layer's input and output."""

    input_transform: ChannelTransform | None = None
    output_transform: ChannelTransform | None = None
    input_grid: Grid | None = None
    per_row: bool = False  # its input has a scale for each row
    shares_weight: bool = False
    is_tied: bool = False  # an embedding table is to share its codes


@dataclass(frozen=True, eq=False)
class LowBitGroup:
    """Layers below 8 bits that read one tensor. Their codes are for that tensor times the transform's gain."""

    layers: tuple[PlacedLayer, ...]
    plans: tuple[LayerPlan, ...]
    transform: ChannelTransform | None


def solve_layer(target: Target, placed: PlacedLayer, context: LayerContext, sample: ChannelStats | None) -> LayerPlan:
    """Without a sample, or with a calibrator for a method, weights are rounded to nearest."""
    layer = placed.layer
    settings = placed.settings
    if placed.scheme is None:
        return LayerPlan(
            layer.name, layer.op.kind, Mode.FLOAT, placed.reason, excluded=settings.exclude and not placed.widened
        )

    matrix, bias = transformed_weights(layer, context)
    few_rows = _transformed_rows(placed, context, sample)
    rows = few_rows if sample and sample.sampled >= _FEWEST_ROWS else None
    mean_row = None if few_rows is None else few_rows.mean(axis=0)
    scheme, partner = _safe_from_overflow(target, placed, placed.scheme)
    if (
        rows is not None
        and (scheme.format.bits < 8 or scheme.format.is_float)
        and settings.clipping
        and layer.groups == 1
    ):
        grid = clipped_grid(matrix, np.mean(rows**2, axis=0), scheme)
    else:
        grid = scheme.fit(matrix, _smallest_scale(target, scheme, context, matrix, bias, partner))

    corrects_bias = settings.bias_correction and (layer.takes_bias or bias is not None)
    gains_from_feedback = scheme.format.bits <= 8 and not context.shares_weight
    if rows is not None and settings.error_feedback and gains_from_feedback:
        # The bias takes care of the mean error, which leaves the feedback free for the rest.
        if corrects_bias:
            rows -= mean_row
        lookups = _lookups_as_noise(rows, context) if context.is_tied else None
        factors = factors_of_sample(rows, layer.groups, lookups)
        codes = round_with_feedback(matrix, grid, factors, partner, layer.weight.is_pruned and scheme.symmetric)
        steps = ["error-feedback rounding"]
    else:
        codes = grid.quantize(matrix)
        steps = ["nearest rounding"]

    if mean_row is not None and corrects_bias:
        correction = bias_correction(matrix, grid.dequantize(codes), mean_row, layer.groups)
        bias = correction if bias is None else bias + correction
        steps.append("bias correction")
    mode = Mode.PER_ROW if context.per_row else placed.mode
    return LayerPlan(
        layer.name, layer.op.kind, mode, _reason(placed, steps), grid, codes, bias, exact_input=placed.exact_input
    )


def solve_low_bit_group(layers: Sequence[PlacedLayer], gram: GramStats) -> LowBitGroup:
    """AWQ for the input that the layers share, then a clipping search and GPTQ for each."""
    first_scheme = layers[0].scheme
    assert first_scheme
    gain = None
    if all(placed.settings.smoothing for placed in layers):
        gain = awq_gain([placed.layer.matrix() for placed in layers], gram.gram, first_scheme)
    hessian = Hessian(gram, gain)
    plans = [_solve_low_bit_layer(placed, hessian, gain) for placed in layers]
    return LowBitGroup(tuple(layers), tuple(plans), None if gain is None else ChannelTransform(gain))


def _solve_low_bit_layer(placed: PlacedLayer, hessian: Hessian, gain: np.ndarray | None) -> LayerPlan:
    layer = placed.layer
    assert placed.scheme
    clipping = placed.settings.clipping
    feedback = placed.settings.error_feedback
    if not feedback:
        hessian = hessian.uncorrelated()
    matrix = layer.matrix() if gain is None else layer.matrix() / gain
    grid, codes = round_low_bit(matrix, hessian, placed.scheme, clipping=clipping)

    steps = []
    if gain is not None:
        steps.append("AWQ")
    if clipping:
        steps.append("clipping search")
    steps.append("GPTQ" if feedback else "nearest rounding")
    bias = layer.bias.read() if layer.bias else None
    return LayerPlan(layer.name, layer.op.kind, placed.mode, _reason(placed, steps), grid, codes, bias)


def _reason(placed: PlacedLayer, steps: list[str]) -> str:
    how = ", ".join(steps)
    return f"{placed.reason}; {how}" if placed.reason else how


def transformed_weights(layer: Layer, context: LayerContext) -> tuple[np.ndarray, np.ndarray | None]:
    """The matrix and bias, with the transforms of the layer's input and output folded in."""
    matrix = np.ascontiguousarray(layer.matrix())
    bias = layer.bias.read() if layer.bias else None
    if context.input_transform:
        matrix, bias = context.input_transform.repeated(layer.taps).fold_into_consumer(matrix, bias, layer.groups)
    if context.output_transform:
        matrix, bias = context.output_transform.fold_into_producer(matrix, bias)
    return matrix, bias


def _transformed_rows(placed: PlacedLayer, context: LayerContext, sample: ChannelStats | None) -> np.ndarray | None:
    """The sampled rows as the layer will see them, if it is to be tuned to them."""
    if sample is None or sample.sampled < _FEWEST_ROWS_FOR_A_MEAN or not placed.settings.is_auto:
        return None
    if context.input_transform is None:
        return sample.rows()
    return context.input_transform.repeated(placed.layer.taps).apply(sample.rows())


def _lookups_as_noise(rows: np.ndarray, context: LayerContext) -> np.ndarray:
    """An input that makes a tied head's errors count in its table too, as much as in a typical channel.

    Feedback moves errors to the columns whose input is quiet. A lookup reads all columns alike, times their gains.
    """
    gain = context.input_transform.gain if context.input_transform else np.ones(rows.shape[1], np.float32)
    typical_size = np.median(np.abs(rows / gain).mean(axis=0))
    return typical_size * gain


def _safe_from_overflow(target: Target, placed: PlacedLayer, scheme: Scheme) -> tuple[Scheme, np.ndarray | None]:
    """A scheme that cannot overflow a 16-bit sum, or else the pairs of columns whose codes must be kept in check."""
    layer = placed.layer
    may_overflow = (
        target.saturates
        and not placed.mode.has_float_input
        and scheme.dtype == "int8"
        and placed.settings.reduce_range is None
        and not layer.is_depthwise  # its kernel widens before it adds
    )
    if not may_overflow:
        return scheme, None
    if scheme.symmetric and layer.view is not None:
        within_taps = target.pairs_within_taps and layer.groups == 1
        return scheme, partners(layer.columns, layer.taps, within_taps)
    return replace(scheme, reduce_range=True), None


def _smallest_scale(
    target: Target,
    scheme: Scheme,
    context: LayerContext,
    matrix: np.ndarray,
    bias: np.ndarray | None,
    partner: np.ndarray | None,
) -> np.ndarray:
    """The weight scale below which a pair of products, or the bias, would overflow."""
    floor = np.full(len(matrix), target.min_scale(scheme))
    if partner is not None:
        floor = np.maximum(floor, largest_pair(matrix, partner) / (PAIR_LIMIT - 1))
    if target.largest_bias_code and context.input_grid and not context.per_row:
        # This holds for a float bias too, since the runtime may make integers of any constant one.
        input_scale = float(context.input_grid.scale)
        floor = np.maximum(floor, _SMALLEST_BIAS_SCALE / input_scale)
        if bias is not None:
            floor = np.maximum(floor, np.abs(bias) / (input_scale * target.largest_bias_code))
    return floor if scheme.granularity == "channel" else floor.max()
