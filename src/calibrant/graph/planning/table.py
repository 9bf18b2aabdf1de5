"""The table that precisions are chosen from: for each layer and embedding table, its options and what they cost."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from calibrant.core.algorithms.mixed_precision import ActivationError, OptionTable, Precision, Unit
from calibrant.core.network.graph import Op
from calibrant.core.numerics import Scheme
from calibrant.core.recipes.settings import NONE
from calibrant.graph.planning.activations import RangeOption
from calibrant.graph.planning.costs import Clock
from calibrant.graph.planning.entries import Mode
from calibrant.graph.planning.groups import Group
from calibrant.graph.planning.modelling import Modeller
from calibrant.graph.planning.placement import ActivationQuantizer, PlacedLayer, Placement
from calibrant.graph.planning.schemes import activation_format, weight_scheme
from calibrant.graph.planning.tables import TABLE_SCHEME, narrow_table_scheme
from calibrant.graph.planning.target import Target
from calibrant.support.parallel import parallel_map

_FLOAT = {"exclude": True}
_INT4 = {"weights": "int4", "activations": NONE}
_LEVELS_OF_A_BYTE = 255
_BYTES_BESIDE_A_BLOCK = 4.5  # its scale and its zero point


def build_table(
    modeller: Modeller, target: Target, clock: Clock, chosen: Sequence[tuple[Group, RangeOption]], narrow: bool
) -> OptionTable:
    """`chosen` holds the option for each group of quantizers. `narrow` also offers 4-bit weights."""
    placement = modeller.placement
    quantized = [placed for placed in placement.layers.values() if placed.scheme]
    inputs = {placed.name: (group, option) for group, option in chosen for placed in group.consumers}

    def layer_unit(placed: PlacedLayer) -> Unit:
        return _layer_unit(modeller, target, clock, placed, inputs.get(placed.name), narrow)

    units = _joined_by_weight(quantized, parallel_map(layer_unit, quantized))
    units += [_table_unit(modeller, target, name, gathers, narrow) for name, gathers in placement.tables.items()]
    unit_of = {operator: unit.name for unit in units for operator in unit.operators}
    roundings = [
        ActivationError(rounding.error, frozenset(unit_of[layer] for layer in rounding.units))
        for rounding in (*_static_roundings(placement, chosen), *_dynamic_roundings(modeller, quantized))
    ]
    by_name = {unit.name: _locked(unit) if placement.ruled.intersection(unit.operators) else unit for unit in units}
    return OptionTable(by_name, roundings)


def _joined_by_weight(layers: Sequence[PlacedLayer], units: Sequence[Unit]) -> list[Unit]:
    """Layers that share a weight move together, since the file would otherwise hold it in several forms."""
    joined: dict[object, Unit] = {}
    for placed, unit in zip(layers, units, strict=True):
        key = placed.layer.weight_name, tuple(precision.name for precision in unit.precisions), placed.scheme
        if first := joined.get(key):
            precisions = tuple(
                replace(ours, error=ours.error + theirs.error, time=ours.time + theirs.time)
                for ours, theirs in zip(first.precisions, unit.precisions, strict=True)
            )
            unit = replace(first, operators=first.operators + unit.operators, precisions=precisions)
        joined[key] = unit
    return list(joined.values())


def _locked(unit: Unit) -> Unit:
    """A unit whose precision a rule of the user's sets has no other."""
    return replace(unit, precisions=(unit.precisions[unit.start],), start=0)


def _layer_unit(
    modeller: Modeller,
    target: Target,
    clock: Clock,
    placed: PlacedLayer,
    given: tuple[Group, RangeOption] | None,
    narrow: bool,
) -> Unit:
    """`given` is how the layer's input is quantized, if it is."""
    layer = placed.layer
    assert placed.scheme
    is_integer = not placed.mode.has_float_input
    transform = given[1].transform if given else None
    slower = clock.leaving_integers(layer)

    def with_changed_weights(name: str, changes: Mapping[str, Any], time: float) -> Precision:
        scheme = _scheme_with(changes, placed, target)
        return Precision(name, changes, modeller.weight_error(placed, scheme), _size(placed, scheme), time)

    start = Precision(
        str(placed.mode),
        {},
        modeller.weight_error(placed, placed.scheme, transform),
        _size(placed, placed.scheme),
        0.0 if is_integer else slower,
        rounds_activations=is_integer,
    )
    narrower = []
    if narrow and _can_narrow(modeller.placement, target, placed):
        narrower.append(with_changed_weights("int4 weights", _INT4, slower))
    wider = []
    if placed.scheme.format.bits < 8:
        wider.append(with_changed_weights("int8 weights", {"weights": "int8", "activations": NONE}, slower))
    elif is_integer and "int16" in target.paired_weights:
        if placed.scheme.format.bits < 16:
            wider.append(with_changed_weights("16 bits", {"weights": "int16", "activations": "int16"}, slower / 2))
    elif is_integer and NONE in target.activations:
        changes = {"weights": placed.scheme.dtype, "activations": NONE}
        # A transform that is only there for this layer goes with its quantizer.
        stays = transform is None or (given is not None and len(given[0].quantizers) > 1)
        error = start.error if stays else modeller.weight_error(placed, placed.scheme)
        wider.append(Precision("a float input", changes, error, start.size, slower))
    elif is_integer and activation_format(placed.settings, target) == "uint8" and "uint16" in target.activations:
        wider.append(Precision("16-bit activations", {"activations": "uint16"}, start.error, start.size, slower / 2))
    wider.append(Precision("float", _FLOAT, 0.0, 4 * layer.size, slower, is_float=True))
    return Unit(layer.name, (layer.name,), (*narrower, start, *wider), start=len(narrower))


def _can_narrow(placement: Placement, target: Target, placed: PlacedLayer) -> bool:
    """A tied head would then need codes apart from its table's, and grow."""
    assert placed.scheme
    has_kernel = "int4" in target.weights and NONE in target.activations and placed.layer.is_linear
    is_free = placed.settings.weights is None and placed.settings.granularity is None
    is_alone = placed not in placement.tied_layers() and not placement.shares_weight(placed)
    if not (has_kernel and is_free and is_alone):
        return False
    return _scheme_with(_INT4, placed, target).format.bits < 8 <= placed.scheme.format.bits


def _scheme_with(changes: Mapping[str, Any], placed: PlacedLayer, target: Target) -> Scheme:
    wanted = weight_scheme(placed.layer, replace(placed.settings, **changes), target)
    return target.adjust_weights(placed.layer, wanted)


def _size(placed: PlacedLayer, scheme: Scheme) -> float:
    """Codes, with a float32 scale and a zero point for each block or row."""
    layer = placed.layer
    scales = layer.outputs * (math.ceil(layer.columns / scheme.block_size) if scheme.granularity == "block" else 1)
    code_bytes = scheme.format.bits / 8
    return layer.size * code_bytes + scales * (4 + code_bytes)


def _table_unit(modeller: Modeller, target: Target, name: str, gathers: Sequence[Op], narrow: bool) -> Unit:
    """A tied table is not offered 4 bits: it shares its head's codes, and a second copy would make the file grow."""
    placement = modeller.placement
    table = placement.network.constants[name]

    def in_blocks(scheme: Scheme, changes: Mapping[str, Any]) -> Precision:
        rows, columns = table.shape
        size = table.size / 2 + rows * math.ceil(columns / scheme.block_size) * _BYTES_BESIDE_A_BLOCK
        return Precision("int4 weights", changes, modeller.table_error(table, gathers, scheme), size)

    rounded = Precision("int8", {}, modeller.table_error(table, gathers, TABLE_SCHEME), table.size)
    narrower = []
    if ruled := placement.narrow_tables.get(name):
        rounded = in_blocks(ruled, {})
    elif narrow and target.gathers_blocks and not placement.tied_layer(name):
        block_size = target.block_sizes[0]
        narrower.append(in_blocks(narrow_table_scheme(block_size), {"weights": "int4", "block_size": block_size}))
    exact = Precision("float", _FLOAT, 0.0, 4 * table.size, is_float=True)
    return Unit(name, tuple(op.name for op in gathers), (*narrower, rounded, exact), len(narrower), is_layer=False)


def _static_roundings(placement: Placement, chosen: Sequence[tuple[Group, RangeOption]]) -> Iterator[ActivationError]:
    for group, option in chosen:
        for quantizer, choice in zip(group.quantizers, option.ranges, strict=True):
            error = choice.likely_error
            layers = _layers_that_need(placement, quantizer)
            if quantizer.serves_all or not layers:
                yield ActivationError(error, layers)
            else:  # each layer can get the float tensor by itself
                yield from (ActivationError(error / len(layers), frozenset([name])) for name in sorted(layers))


def _layers_that_need(placement: Placement, quantizer: ActivationQuantizer) -> frozenset[str]:
    """The static layers that read through a quantizer, and the nearest one before it if that writes through it."""
    network = placement.network
    operators = [op for op in network.consumers[quantizer.tensor] if quantizer.feeds(op)]
    names = {op.name for op in operators if _is_static(placement, op)}
    if quantizer.serves_all or not names:
        producer = network.producer.get(quantizer.tensor)
        while producer and producer.name not in placement.layers:
            activations = network.activations(producer)
            producer = network.producer.get(activations[0]) if activations else None
        if producer and _is_static(placement, producer):
            names.add(producer.name)
    return frozenset(names)


def _is_static(placement: Placement, op: Op) -> bool:
    return op.name in placement.layers and placement.layers[op.name].mode is Mode.STATIC


def _dynamic_roundings(modeller: Modeller, layers: Sequence[PlacedLayer]) -> Iterator[ActivationError]:
    for placed in layers:
        given = modeller.estimates.of_input(placed.layer)
        if placed.mode is Mode.DYNAMIC and given:
            step = given.spread / _LEVELS_OF_A_BYTE
            yield ActivationError(given.sensitivity.total * step**2 / 12, frozenset([placed.name]))
