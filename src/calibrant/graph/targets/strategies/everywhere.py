"""For accelerators without float kernels: every operator reads and writes integers."""

from collections.abc import Sequence

from calibrant.core.network.graph import Op
from calibrant.core.network.layers import BIAS_INDEX, OperatorInput
from calibrant.core.network.operators import CONTROL_FLOW, QDQ, SHAPE_QUERIES, WEIGHTED
from calibrant.core.numerics import Scheme
from calibrant.core.recipes.settings import Settings
from calibrant.graph.planning.entries import Mode
from calibrant.graph.planning.placement import Operand, Placement
from calibrant.graph.planning.schemes import activation_scheme
from calibrant.graph.planning.target import Target
from calibrant.graph.targets.strategies.draft import Draft

# A Relu or Clip after one of these is part of its kernel.
FUSE_ACTIVATIONS = (*WEIGHTED, "Add", "Mul")
# Their further inputs are bounds, sizes or indices rather than data.
_ONE_DATA_INPUT = ("Clip", "Dropout", "Pad", "Resize", "Range")
_NEVER_WRAPPED = (*QDQ, *CONTROL_FLOW, *SHAPE_QUERIES)


def draft_everywhere(placement: Placement, target: Target, inside_kernels: set[str] | None = None) -> Draft:
    """An operator whose format differs from that of a tensor it reads gets a second quantizer, as a conversion.

    `inside_kernels` are the tensors that get none. By default they are those of `usually_inside_kernels`.
    """
    network = placement.network
    if inside_kernels is None:
        inside_kernels = usually_inside_kernels(placement)
    quantizable = network.floats - inside_kernels - placement.defects.keys()
    layer_constants = _layer_constants(placement)
    draft = Draft()

    if default := activation_scheme(placement.defaults, target):
        for name in network.inputs:
            if name in quantizable:
                draft.add(name, default, placement.defaults)

    wrapped = []
    for op in network.ops:
        kernel = network.producer[op.input(0)] if op.input(0) in inside_kernels else op
        settings = placement.settings[kernel.name]
        scheme = _scheme(placement, target, op, settings)
        if scheme is None:
            continue
        wrapped.append(op)
        data_inputs = op.inputs[:1] if op.kind in _ONE_DATA_INPUT else op.inputs
        for position, name in enumerate(data_inputs):
            slot = OperatorInput(op, position)
            if name in quantizable:
                draft.add(name, scheme, settings, op)
            elif slot not in layer_constants and _is_usable_constant(placement, name):
                draft.add_operand(Operand(slot, scheme))
        for name in op.outputs:
            if name in quantizable:
                draft.change(draft.add(name, scheme, settings), fixed=target.fixed_grids.get((op.kind, scheme.dtype)))

    # Forward comes last, so that it wins where both apply.
    _pass_grids_back(placement, target, draft, wrapped)
    _pass_grids_forward(target, draft, wrapped)
    return draft


def usually_inside_kernels(placement: Placement) -> set[str]:
    """The tensors before a bias or a fused activation, which never leave the accumulator."""
    network = placement.network
    inside: set[str] = set()
    for op in network.ops:
        if op.kind in FUSE_ACTIVATIONS:
            inside.update(name for name in op.outputs if network.after_activation(name) != name)
    for placed in placement.layers.values():
        product = placed.layer.op.outputs[0]
        if product != placed.layer.output:
            inside.add(product)
    return inside


def _layer_constants(placement: Placement) -> set[OperatorInput]:
    slots = set()
    for placed in placement.layers.values():
        layer = placed.layer
        slots.add(OperatorInput(layer.op, layer.weight_index))
        slots.add(layer.bias_at or OperatorInput(layer.op, BIAS_INDEX))
    return slots


def _scheme(placement: Placement, target: Target, op: Op, settings: Settings) -> Scheme | None:
    """The scheme of an operator's tensors, or None if it stays float."""
    if settings.exclude or op.kind in _NEVER_WRAPPED:
        return None
    placed = placement.layers.get(op.name)
    if placed and placed.mode is not Mode.STATIC:
        return None
    return activation_scheme(settings, target)


def _is_usable_constant(placement: Placement, name: str) -> bool:
    constant = placement.network.constants.get(name)
    return constant is not None and constant.is_float and name not in placement.defects


def _pass_grids_back(placement: Placement, target: Target, draft: Draft, ops: Sequence[Op]) -> None:
    network = placement.network
    for op in reversed(ops):
        output = draft.for_all(op.outputs[0])
        if op.kind not in target.passes_grid_back or output is None:
            continue
        for name in network.activations(op):
            given = draft.feeding(op, name)
            if given is None or given.fixed or (given.serves_all and name in network.returned):
                continue
            if len(given.consumers or network.consumers[name]) == 1:
                draft.change(given, range_from=output.range_from)


def _pass_grids_forward(target: Target, draft: Draft, ops: Sequence[Op]) -> None:
    for op in ops:
        given = draft.feeding(op, op.input(0))
        if op.kind not in target.keeps_grid or given is None:
            continue
        for name in op.outputs:
            if output := draft.for_all(name):
                draft.change(output, range_from=given.range_from, fixed=given.fixed)
