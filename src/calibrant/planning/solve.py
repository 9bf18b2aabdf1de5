"""From a placement and statistics to a plan: activations first, then the weights that must fit them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from calibrant.network.graph import Network
from calibrant.numerics import Grid
from calibrant.numerics.transforms import ChannelTransform
from calibrant.parallel import parallel_map
from calibrant.planning.activations import GroupSolution, solve_group
from calibrant.planning.encoding import with_all_codes
from calibrant.planning.entries import ActivationPlan, ConstantPlan, LayerPlan, Mode, Rescaling, TablePlan
from calibrant.planning.groups import Group, find_groups
from calibrant.planning.placement import ActivationQuantizer, Operand, PlacedLayer, Placement
from calibrant.planning.plan import Plan
from calibrant.planning.regions import find_closed_region
from calibrant.planning.rules import RuleSet
from calibrant.planning.tables import rounded_table, shared_table
from calibrant.planning.target import Target
from calibrant.planning.weights import LayerContext, LowBitGroup, solve_layer
from calibrant.stats import Statistics, row_samples

Grids = Mapping[ActivationQuantizer, Grid]


def solve(
    placement: Placement, target: Target, rules: RuleSet, stats: Statistics, walked: Sequence[LowBitGroup] = ()
) -> Plan:
    """The `walked` layers were solved by the walk over blocks, and are taken as they are."""
    network = placement.network
    solved = {plan.name: plan for group in walked for plan in group.plans}

    groups = find_groups(placement, target, stats, solved)
    solutions = parallel_map(lambda group: solve_group(placement, target, stats, group), groups, "Choosing ranges")
    solutions += [_awq_solution(placement, group) for group in walked if group.transform]
    grids = _grids(placement, target, solutions)
    contexts = _layer_contexts(placement, solutions, grids)

    def layer_plan(placed: PlacedLayer) -> LayerPlan:
        if placed.name in solved:
            return solved[placed.name]
        sample = row_samples(stats).get(placed.layer.view) if placed.layer.view else None
        return solve_layer(target, placed, contexts[placed.name], sample)

    layers = parallel_map(layer_plan, list(placement.layers.values()), "Rounding weights")
    layers += [LayerPlan(op.name, op.kind, Mode.FLOAT, reason) for op, reason in placement.left_float]
    constants = [constant for solution in solutions for constant in _rescaled_constants(network, solution)]
    constants += [_operand_plan(placement, target, grids, operand) for operand in placement.quantizers.operands]
    plan = Plan(
        fingerprint=network.fingerprint,
        target=target.name,
        recipe=rules.to_document(),
        layers=layers,
        activations=[entry for solution in solutions for entry in _activation_plans(solution, grids)],
        constants=constants,
        tables=[_table_plan(placement, name, layers, contexts) for name in placement.tables],
        rescalings=[rescaling for solution in solutions if (rescaling := _rescaling(network, solution))],
    )
    return with_all_codes(plan, network, target)


def _awq_solution(placement: Placement, walked: LowBitGroup) -> GroupSolution:
    """AWQ's gains fold into a normalization that only these layers read. Anywhere else they cost a Mul."""
    region = find_closed_region(placement, walked.layers[0])
    folds = region is not None and not region.producers and set(region.consumers) == set(walked.layers)
    group = Group(quantizers=(), consumers=walked.layers, region=region if folds else None)
    return GroupSolution(group, "auto: channels scaled for low-bit weights (AWQ)", transform=walked.transform)


def _grids(placement: Placement, target: Target, solutions: Sequence[GroupSolution]) -> Grids:
    network = placement.network
    solution_of = {quantizer: solution for solution in solutions for quantizer in solution.ranges}
    grids = {}
    for quantizer in placement.quantizers:
        scheme = quantizer.scheme
        if quantizer.fixed:
            scale, zero_point = quantizer.fixed
            grid = Grid(scheme, np.array(scale, np.float32), np.array(zero_point, np.int32))
        else:
            leader = placement.quantizers.in_format(quantizer.range_from, scheme.dtype)
            if leader is None or leader.fixed or leader.range_from != quantizer.range_from:
                leader = quantizer
            low, high = solution_of[leader].ranges[leader]
            # A runtime drops a Relu or Clip only if the grid stays within its bounds.
            ceiling = network.ceiling(network.producer.get(quantizer.range_from))
            if ceiling and not _adds_operators_before(solution_of[quantizer]):
                low = 0.0
                high = min(high, ceiling)
            grid = scheme.grid(low, high, target.min_scale(scheme))
        grids[quantizer] = target.adjust_grid(network.producer.get(quantizer.tensor), grid)
    return grids


def _adds_operators_before(solution: GroupSolution) -> bool:
    """Whether operators come between the tensor and its quantizer."""
    return solution.row_scaling is not None or (solution.transform is not None and solution.group.region is None)


def _layer_contexts(placement: Placement, solutions: Sequence[GroupSolution], grids: Grids) -> dict[str, LayerContext]:
    input_transforms: dict[str, ChannelTransform] = {}
    output_transforms: dict[str, ChannelTransform] = {}
    per_row: set[str] = set()
    for solution in solutions:
        group = solution.group
        if solution.row_scaling:
            per_row.update(placed.name for placed in group.consumers)
        if solution.transform:
            input_transforms |= {placed.name: solution.transform for placed in group.consumers}
        if solution.transform and group.region:
            output_transforms |= {placed.name: solution.transform for placed in group.region.producers}

    contexts = {}
    for name, placed in placement.layers.items():
        quantizer = placement.quantizers.feeding(placed.layer.op, placed.layer.input)
        contexts[name] = LayerContext(
            input_transform=input_transforms.get(name),
            output_transform=output_transforms.get(name),
            input_grid=grids[quantizer] if quantizer else None,
            per_row=name in per_row,
            shares_weight=placement.shares_weight(placed),
        )
    return contexts


def _activation_plans(solution: GroupSolution, grids: Grids) -> Iterator[ActivationPlan]:
    group = solution.group
    rows = solution.row_scaling
    added = None  # the transform, where it takes operators of its own
    if solution.transform and not group.folds:
        spatial_axes = len(group.layers[0].layer.weight.shape) - 2
        added = solution.transform.with_trailing_axes(spatial_axes)

    if added and not group.quantizers:
        consumers = [placed.name for placed in group.consumers]
        yield ActivationPlan(group.consumers[0].layer.input, None, consumers, solution.reason, added)
    for quantizer in group.quantizers:
        yield ActivationPlan(
            tensor=quantizer.tensor,
            grid=grids[quantizer],
            consumers=None if quantizer.consumers is None else list(quantizer.consumers),
            reason=_reason(quantizer, solution),
            transform=added,
            row_floor=rows.floor if rows else None,
            row_magnitudes=rows is not None and rows.low == -1,
            restored=added is not None and group.region is not None,
        )


def _reason(quantizer: ActivationQuantizer, solution: GroupSolution) -> str:
    if quantizer.fixed:
        return "fixed by the target"
    if quantizer.range_from != quantizer.tensor:
        return f"shared with {quantizer.range_from}"
    return solution.reason


def _rescaled_constants(network: Network, solution: GroupSolution) -> Iterator[ConstantPlan]:
    """The factors and terms of the normalizations that put a transform in."""
    region = solution.group.region
    if region is None or solution.transform is None:
        return
    for slot in region.scales:
        values = network.constants[slot.tensor].read() * solution.transform.gain
        yield ConstantPlan(slot.op.name, slot.position, values)
    for slot in region.offsets:
        values = solution.transform.apply(network.constants[slot.tensor].read())
        yield ConstantPlan(slot.op.name, slot.position, values)


def _rescaling(network: Network, solution: GroupSolution) -> Rescaling | None:
    region = solution.group.region
    if region is None or solution.transform is None:
        return None
    inner = [tensor for tensor in region.tensors if tensor not in network.returned]
    return Rescaling(inner, region.axis, solution.transform)


def _operand_plan(placement: Placement, target: Target, grids: Grids, operand: Operand) -> ConstantPlan:
    op, position = operand.slot
    values = placement.network.constants[operand.slot.tensor].read()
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
    if tied := placement.tied_layer(name):
        head = next(layer for layer in layers if layer.name == tied.name)
        if shared := shared_table(name, head, contexts[tied.name]):
            return shared
    return rounded_table(name, placement.network.constants[name].read())
