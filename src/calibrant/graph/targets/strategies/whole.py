"""For runtimes whose integer kernels all write integers, and that have float kernels on some devices only.

Where every operator has an integer kernel, the whole model runs on integers. Otherwise it needs a device with float
kernels anyway. Integers then go only from one layer to the next, since any other rounding would gain nothing.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from calibrant.core.network.graph import Network, Op
from calibrant.core.network.operators import SHAPE_QUERIES
from calibrant.core.numerics import FORMATS, Scheme
from calibrant.core.recipes.settings import NONE
from calibrant.errors import CalibrantError, choose
from calibrant.graph.planning.entries import Mode
from calibrant.graph.planning.placement import Placement, Quantizers
from calibrant.graph.planning.schemes import activation_scheme
from calibrant.graph.planning.target import Target
from calibrant.graph.targets.strategies.everywhere import FUSE_ACTIVATIONS, draft_everywhere

_FLOAT = "float32"
_EDGE_TYPES = (_FLOAT, "int8", "uint8", "int16")


def quantize_whole(placement: Placement, target: Target, without_kernel: Collection[Op] = ()) -> Quantizers:
    """`without_kernel` are operators that must stay float, besides those that the target gives a reason for."""
    network = placement.network
    default = activation_scheme(placement.defaults, target)
    integer_inputs = _integer_edges(placement, default, network.inputs, placement.edges.inputs, "input")
    integer_outputs = _integer_edges(placement, default, network.outputs, placement.edges.outputs, "output")

    kernels = [op for op in network.ops if _is_kernel_on_floats(network, op)]
    able = [op for op in kernels if op not in without_kernel and _can_be_integer(placement, target, op)]
    entries = {0, *(entry.scope for entry in network.signatures.values())}
    whole = entries - {op.scope for op in set(kernels).difference(able)}
    is_whole = 0 in whole
    integer = _chains(placement, able, integer_inputs, integer_outputs)
    integer.update(op for op in able if op.scope in whole)

    settings = dict(placement.settings)
    for op in network.ops:
        if op not in integer:
            settings[op.name] = replace(settings[op.name], exclude=True)
    # The defaults only decide whether the model's inputs are rounded for all of their consumers.
    defaults = placement.defaults if is_whole else replace(placement.defaults, activations=NONE)
    draft = draft_everywhere(replace(placement, settings=settings, defaults=defaults), target)
    if default:
        for name in integer_inputs:
            draft.add(name, default, placement.defaults)
        for name in integer_outputs:
            if not draft.for_all(name):
                draft.add_unused(name, default, placement.defaults)
    return draft.finished()


def edge_types(network: Network, names: Sequence[str], types: Sequence[str], side: str) -> dict[str, str]:
    """The integer type that was asked for each float32 input or output. `side` says which of the two these are."""
    chosen = [choose(f"{side} type", name, _EDGE_TYPES) for name in types] or [_FLOAT]
    if len(chosen) == 1:
        chosen *= len(names)
    if len(chosen) != len(names):
        raise CalibrantError(
            f"{len(chosen)} {side} types were given, and the model has {len(names)} {side}s. "
            "Give one type for all, or one for each."
        )
    asked = {name: dtype for name, dtype in zip(names, chosen, strict=True) if dtype != _FLOAT}
    if asked and network.floats.isdisjoint(asked):
        raise CalibrantError(f"The {side} {next(iter(asked))!r} is not float32, so its type stays. Leave it out.")
    return {name: dtype for name, dtype in asked.items() if name in network.floats}


def _integer_edges(
    placement: Placement, default: Scheme | None, names: Sequence[str], types: Sequence[str], side: str
) -> list[str]:
    asked = edge_types(placement.network, names, types, side)
    for name, dtype in asked.items():
        if default is None or FORMATS[dtype].bits != default.format.bits:
            wanted = "int16" if dtype == "int16" else "int8"
            raise CalibrantError(
                f"An {side} of {dtype} needs {wanted} activations. Give those, or another {side} type."
            )
        if defect := placement.defects.get(name):
            raise CalibrantError(f"The {side} {name!r} {defect.value}, so it cannot be {dtype}. Leave it float32.")
    return list(asked)


def _is_kernel_on_floats(network: Network, op: Op) -> bool:
    """Whether it reads or gives floats, and is not a Relu or Clip that belongs to the operator before it."""
    producer = network.producer.get(op.input(0))
    if producer and producer.kind in FUSE_ACTIVATIONS and network.after_activation(op.input(0)) != op.input(0):
        return False
    return op.kind not in SHAPE_QUERIES and not network.floats.isdisjoint((*op.inputs, *op.outputs))


def _results(network: Network, op: Op) -> list[str]:
    floats = [name for name in op.outputs if name in network.floats]
    return [network.after_activation(name) for name in floats] if op.kind in FUSE_ACTIVATIONS else floats


def _can_be_integer(placement: Placement, target: Target, op: Op) -> bool:
    network = placement.network
    settings = placement.settings[op.name]
    if any(name in placement.defects for name in (*op.inputs, *_results(network, op))):
        return False
    if placed := placement.layers.get(op.name):
        return placed.mode is Mode.STATIC
    looks_up_floats = op.kind == "Gather" and op.input(0) in network.constants and not settings.embeddings
    if settings.exclude or looks_up_floats or target.why_float(network, op):
        return False
    return activation_scheme(settings, target) is not None


def _chains(placement: Placement, able: Sequence[Op], inputs: Collection[str], outputs: Collection[str]) -> set[Op]:
    """The layers, and the operators that get only integers and lead to a layer or to one of these outputs."""
    network = placement.network
    arriving = set(inputs)
    reached = []
    for op in able:
        given = network.activations(op)
        if op.name in placement.layers or (given and arriving.issuperset(given)):
            reached.append(op)
            arriving.update(_results(network, op))

    wanted = set(outputs)
    links = set()
    for op in reversed(reached):
        if op.name in placement.layers or not wanted.isdisjoint(_results(network, op)):
            links.add(op)
            wanted.update(network.activations(op))
    return links
