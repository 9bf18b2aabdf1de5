"""For Circle files: every operator that can be is on integers, and any other stands between conversions."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from calibrant.core.network.graph import Network, Op
from calibrant.core.numerics import Scheme
from calibrant.core.recipes.settings import NONE
from calibrant.errors import CalibrantError, choose
from calibrant.graph.planning.placement import Defect, FixedGrid, Operand, Placement, Quantizers
from calibrant.graph.planning.schemes import activation_format
from calibrant.graph.planning.target import Target
from calibrant.graph.targets.strategies.draft import Draft
from calibrant.graph.targets.strategies.everywhere import draft_everywhere
from calibrant.graph.targets.strategies.whole import edge_types

EDGE_TYPES = ("float32", "uint8", "int16")
PAD_WITH_LOWEST = "litert.PAD_WITH_LOWEST"


def fused_in_file(network: Network) -> set[str]:
    """The tensors before a Relu or Clip that the file has as an option of the operator before it."""
    functions = (op for op in network.ops if op.attributes.get("was_fused"))
    return {op.inputs[0] for op in functions if network.after_activation(op.inputs[0]) != op.inputs[0]}


def quantize_circle(placement: Placement, target: Target, inside_kernels: set[str]) -> Quantizers:
    """`inside_kernels` are the tensors that get no grid of their own."""
    placement = replace(placement, defects=_defects_that_matter(placement))
    network = placement.network
    settings = dict(placement.settings)
    for op in network.ops:
        # The grid after a Relu or Clip would be taken for that of its input too.
        before = network.producer.get(op.input(0)) if network.ceiling(op) else None
        if _stays_float(placement, target, op, inside_kernels) or (before and settings[before.name].exclude):
            settings[op.name] = replace(settings[op.name], exclude=True)
    draft = draft_everywhere(replace(placement, settings=settings), target, inside_kernels)
    _pass_on_grids_of_constants(placement, target, draft)
    _add_edges(placement, target, draft)
    return draft.finished()


def widened_between_layers(placement: Placement, target: Target) -> Placement:
    """An operator is int16 if the nearest layers on both sides of it are wider than uint8, unless a rule sets it.

    Rounding to uint8 there would cost two conversions, and undo what those layers were widened for.
    """
    network = placement.network
    if activation_format(placement.defaults, target) != "uint8":
        return placement
    narrow = {name for name, placed in placement.layers.items() if placed.scheme and placed.scheme.dtype == "uint8"}
    wide = placement.layers.keys() - narrow
    beside_narrow = _reached_from(placement, narrow)
    widened = _reached_from(placement, wide) - beside_narrow - placement.ruled
    settings = dict(placement.settings)
    for name in widened:
        settings[name] = replace(settings[name], weights="int16", activations="int16", granularity="channel")

    # The defaults only decide whether the model's inputs are rounded to uint8 on their way to all consumers.
    readers = {op.name for name in network.inputs for op in network.consumers[name]}
    defaults = placement.defaults
    if not readers.isdisjoint(wide | widened):
        defaults = replace(defaults, weights="int16", activations="int16", granularity="channel")
    return replace(placement, settings=settings, defaults=defaults)


def _reached_from(placement: Placement, layers: Collection[str]) -> set[str]:
    """The operators that come after or before one of these layers, with no other layer in between."""
    network = placement.network
    after = set(layers)
    for op in network.ops:
        producers = {network.producer[name].name for name in op.inputs if name in network.producer}
        if op.name not in placement.layers and producers & after:
            after.add(op.name)
    before = set(layers)
    for op in reversed(network.ops):
        consumers = {consumer.name for name in op.outputs for consumer in network.consumers[name]}
        if op.name not in placement.layers and consumers & before:
            before.add(op.name)
    return (after | before) - placement.layers.keys()


def _defects_that_matter(placement: Placement) -> Mapping[str, Defect]:
    """A tensor that is padded with minus infinity has no range, and needs none: it keeps its input's grid."""
    padded = {op.outputs[0] for op in placement.network.ops if op.kind == PAD_WITH_LOWEST}
    return {name: defect for name, defect in placement.defects.items() if name not in padded}


def _stays_float(placement: Placement, target: Target, op: Op, inside_kernels: set[str]) -> bool:
    network = placement.network
    results = [network.after_activation(name) if name in inside_kernels else name for name in op.outputs]
    if any(name in placement.defects for name in (*op.inputs, *results)):
        return True
    return op.name not in placement.layers and target.why_float(network, op) is not None


def _pass_on_grids_of_constants(placement: Placement, target: Target, draft: Draft) -> None:
    """A Gather from a table copies its codes, so its output and all that keeps that grid must have the table's."""
    operands = {operand.slot.op: operand for operand in draft.finished().operands if operand.slot.position == 0}
    for op in placement.network.ops:
        if op.kind not in target.keeps_grid:
            continue
        given = draft.feeding(op, op.input(0))
        fixed = _grid_of(placement, target, operands[op]) if op in operands else given and given.fixed
        for output in filter(None, map(draft.for_all, op.outputs)):
            if fixed:
                draft.change(output, fixed=fixed, range_from=output.tensor)


def _grid_of(placement: Placement, target: Target, operand: Operand) -> FixedGrid:
    values = placement.network.constants[operand.slot.tensor].read()
    grid = operand.scheme.fit(values, target.min_scale(operand.scheme))
    return FixedGrid(float(grid.scale), int(grid.zero_point))


def _add_edges(placement: Placement, target: Target, draft: Draft) -> None:
    """An input or output of another type than its operator's gets a grid of its own, from the same range."""
    network = placement.network
    sides = (("input", network.inputs, placement.edges.inputs), ("output", network.outputs, placement.edges.outputs))
    for side, names, types in sides:
        for name, dtype in edge_types(network, names, types, side).items():
            choose(f"{side} type", dtype, EDGE_TYPES)
            if activation_format(placement.defaults, target) == NONE:
                raise CalibrantError(
                    f"An {side} of {dtype} needs integer activations. Give those, or leave it float32."
                )
            if defect := placement.defects.get(name):
                raise CalibrantError(f"The {side} {name!r} {defect.value}, so it cannot be {dtype}. Make it float32.")
            draft.add_unused(name, Scheme(dtype, symmetric=dtype in target.symmetric_activations), placement.defaults)
