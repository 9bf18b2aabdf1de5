"""Puts the chosen options and the solved layers together as a plan."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from calibrant.core.algorithms.noise import RangeChoice
from calibrant.core.network.graph import Network
from calibrant.core.numerics import Grid
from calibrant.core.numerics.transforms import ChannelTransform
from calibrant.core.recipes.rules import RuleSet
from calibrant.graph.planning.activations import RangeOption
from calibrant.graph.planning.encoding import with_all_codes
from calibrant.graph.planning.entries import ActivationPlan, ConstantPlan, LayerPlan, Mode, Rescaling, TablePlan
from calibrant.graph.planning.groups import Group
from calibrant.graph.planning.placement import ActivationQuantizer, Operand, Placement
from calibrant.graph.planning.plan import Plan
from calibrant.graph.planning.regions import find_closed_region
from calibrant.graph.planning.tables import rounded_table, shared_table
from calibrant.graph.planning.target import Target
from calibrant.graph.planning.weights import LayerContext, LowBitGroup, transformed_weights

Grids = Mapping[ActivationQuantizer, Grid]


Chosen = tuple[Group, RangeOption]


def assemble(
    placement: Placement,
    target: Target,
    rules: RuleSet,
    chosen: Sequence[Chosen],
    grids: Grids,
    contexts: Mapping[str, LayerContext],
    layers: Sequence[LayerPlan],
) -> Plan:
    network = placement.network
    left_float = [LayerPlan(op.name, op.kind, Mode.FLOAT, reason) for op, reason in placement.left_float]
    constants = [constant for group, option in chosen for constant in _rescaled_constants(network, group, option)]
    constants += _rescaled_float_layers(placement, contexts)
    constants = _with_operands(placement, target, grids, constants)
    plan = Plan(
        fingerprint=network.fingerprint,
        target=target.name,
        recipe=rules.to_document(),
        layers=[*layers, *left_float],
        activations=[entry for group, option in chosen for entry in _activation_plans(group, option, grids)],
        constants=constants,
        tables=[_table_plan(placement, name, layers, contexts) for name in placement.tables],
        rescalings=[rescaling for group, option in chosen if (rescaling := _rescaling(network, group, option))],
        adaptation=network.adaptation,
        edges=placement.edges,
    )
    return with_all_codes(plan, network, target)


def awq_choice(placement: Placement, walked: LowBitGroup) -> Chosen:
    """AWQ's gains fold into a normalization that only these layers read. Anywhere else they cost a Mul."""
    region = find_closed_region(placement, walked.layers[0])
    folds = region is not None and not region.producers and set(region.consumers) == set(walked.layers)
    group = Group(quantizers=(), consumers=walked.layers, region=region if folds else None)
    return group, RangeOption("auto: channels scaled for low-bit weights (AWQ)", transform=walked.transform)


def quantizer_grids(placement: Placement, target: Target, chosen: Sequence[Chosen]) -> Grids:
    network = placement.network
    ranges: dict[ActivationQuantizer, RangeChoice] = {}
    behind_added_operators: set[ActivationQuantizer] = set()
    for group, option in chosen:
        ranges.update(zip(group.quantizers, option.ranges, strict=True))
        if option.row_scaling or (option.transform and group.region is None):
            behind_added_operators.update(group.quantizers)

    grids = {}
    for quantizer in placement.quantizers:
        scheme = quantizer.scheme
        if quantizer.fixed:
            scale, zero_point = quantizer.fixed
            grid = Grid(scheme, np.array(scale, np.float32), np.array(zero_point, np.int32))
        else:
            choice = ranges[placement.quantizers.leader_of(quantizer)]
            headroom = target.auto.headroom.get(scheme.dtype, 1.0) if quantizer.settings.is_auto else 1.0
            low = choice.low * headroom
            high = choice.high * headroom
            # A runtime drops a Relu or Clip only if the grid stays within its bounds.
            ceiling = network.ceiling(network.producer.get(quantizer.range_from))
            if ceiling and quantizer not in behind_added_operators:
                low = 0.0
                high = min(high, ceiling)
            grid = scheme.grid(low, high, target.min_scale(scheme))
        grids[quantizer] = target.adjust_grid(network.producer.get(quantizer.tensor), grid)
    return grids


def layer_contexts(placement: Placement, chosen: Sequence[Chosen], grids: Grids) -> dict[str, LayerContext]:
    input_transforms: dict[str, ChannelTransform] = {}
    output_transforms: dict[str, ChannelTransform] = {}
    per_row: set[str] = set()
    for group, option in chosen:
        if option.row_scaling:
            per_row.update(placed.name for placed in group.consumers)
        if option.transform:
            input_transforms |= {placed.name: option.transform for placed in group.consumers}
        if option.transform and group.region:
            output_transforms |= {placed.name: option.transform for placed in group.region.producers}

    tied = placement.tied_layers()
    contexts = {}
    for name, placed in placement.layers.items():
        quantizer = placement.quantizers.feeding(placed.layer.op, placed.layer.input)
        contexts[name] = LayerContext(
            input_transform=input_transforms.get(name),
            output_transform=output_transforms.get(name),
            input_grid=grids[quantizer] if quantizer else None,
            per_row=name in per_row,
            shares_weight=placement.shares_weight(placed),
            is_tied=placed in tied,
        )
    return contexts


def _activation_plans(group: Group, option: RangeOption, grids: Grids) -> Iterator[ActivationPlan]:
    rows = option.row_scaling
    added = None  # the transform, where it takes operators of its own
    if option.transform and not group.folds:
        spatial_axes = len(group.layers[0].layer.weight.shape) - 2
        added = option.transform.with_trailing_axes(spatial_axes)

    if added and not group.quantizers:
        consumers = [placed.name for placed in group.consumers]
        yield ActivationPlan(group.consumers[0].layer.input, None, consumers, option.reason, added)
    for quantizer in group.quantizers:
        yield ActivationPlan(
            tensor=quantizer.tensor,
            grid=grids[quantizer],
            consumers=None if quantizer.consumers is None else list(quantizer.consumers),
            reason=_reason(quantizer, option),
            transform=added,
            row_floor=rows.floor if rows else None,
            row_magnitudes=rows is not None and rows.by_magnitude,
            restored=added is not None and group.region is not None,
        )


def _reason(quantizer: ActivationQuantizer, option: RangeOption) -> str:
    if quantizer.fixed:
        return "fixed by the target"
    if quantizer.range_from != quantizer.tensor:
        return f"shared with {quantizer.range_from}"
    return option.reason


def _rescaled_constants(network: Network, group: Group, option: RangeOption) -> Iterator[ConstantPlan]:
    """The factors and terms of the normalizations that put a transform in."""
    region = group.region
    if region is None or option.transform is None:
        return
    for slot in region.scales:
        values = network.constants[slot.tensor].read() * option.transform.gain
        yield ConstantPlan(slot.op.name, slot.position, values)
    for slot in region.offsets:
        values = option.transform.apply(network.constants[slot.tensor].read())
        yield ConstantPlan(slot.op.name, slot.position, values)


def _rescaled_float_layers(placement: Placement, contexts: Mapping[str, LayerContext]) -> Iterator[ConstantPlan]:
    for name, placed in placement.layers.items():
        context = contexts[name]
        if placed.scheme is None and (context.input_transform or context.output_transform):
            layer = placed.layer
            matrix, bias = transformed_weights(layer, context)
            yield ConstantPlan(name, layer.weight_index, np.ascontiguousarray(layer.stored(matrix)))
            if layer.bias_at:
                yield ConstantPlan(layer.bias_at.op.name, layer.bias_at.position, bias)


def _rescaling(network: Network, group: Group, option: RangeOption) -> Rescaling | None:
    region = group.region
    if region is None or option.transform is None:
        return None
    inner = [tensor for tensor in region.tensors if tensor not in network.returned]
    return Rescaling(inner, region.axis, option.transform)


def _with_operands(
    placement: Placement, target: Target, grids: Grids, rescaled: Sequence[ConstantPlan]
) -> list[ConstantPlan]:
    """The rescaled constants and the quantized ones. One that is both is rounded after it was rescaled."""
    in_float = {(constant.op, constant.index): constant for constant in rescaled}
    quantized = []
    for operand in placement.quantizers.operands:
        changed = in_float.pop((operand.slot.op.name, operand.slot.position), None)
        values = changed.values if changed else placement.network.constants[operand.slot.tensor].read()
        quantized.append(_operand_plan(placement, target, grids, operand, np.asarray(values, np.float32)))
    return [*in_float.values(), *quantized]


def _operand_plan(
    placement: Placement, target: Target, grids: Grids, operand: Operand, values: np.ndarray
) -> ConstantPlan:
    op, position = operand.slot
    output = placement.quantizers.feeding(op, placement.network.after_activation(op.outputs[0]))
    if output and output.tensor == op.outputs[0] and op.kind in target.passes_grid_back:
        grid = grids[output]
    else:
        grid = operand.scheme.fit(values, target.min_scale(operand.scheme))
    grid, codes = target.encode_operand(op, placement.settings[op.name], values, grid)
    return ConstantPlan(op.name, position, grid=grid, codes=codes)


def _table_plan(
    placement: Placement, name: str, layers: Sequence[LayerPlan], contexts: Mapping[str, LayerContext]
) -> TablePlan:
    if scheme := placement.narrow_tables.get(name):
        return rounded_table(name, placement.network.constants[name].read(), scheme)
    if tied := placement.tied_layer(name):
        head = next(layer for layer in layers if layer.name == tied.name)
        if shared := shared_table(name, head, contexts[tied.name]):
            return shared
    return rounded_table(name, placement.network.constants[name].read())
