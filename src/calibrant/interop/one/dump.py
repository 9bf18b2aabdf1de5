"""ONE's tensor dump: for each tensor, the fields that it has. It only copies what a plan decided."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from calibrant.errors import warn
from calibrant.files import PathLike, atomic_write
from calibrant.network.graph import Network
from calibrant.network.layers import Layer, find_layers
from calibrant.numerics import Grid
from calibrant.planning.entries import LayerPlan
from calibrant.planning.plan import Plan

Fields = dict[str, np.ndarray]
Dump = dict[str, Fields]


def dump_of_plan(network: Network, plan: Plan) -> Dump:
    """The codes and grids of all that the plan quantizes."""
    dump = _float_dump(network)
    for activation in plan.activations:
        assert activation.grid
        # A quantizer for only some consumers is a conversion, which ONE does with an operator named Quantize.
        name = activation.tensor if activation.consumers is None else f"{activation.tensor}_Quantize"
        dump[name] = _grid_fields(activation.grid)

    layers = list(_quantized_layers(network, plan))
    constants = [(layer.weight_name, _weight_fields(layer, entry, as_floats=False)) for layer, entry in layers]
    for layer, entry in layers:
        if layer.bias_at and entry.integer_bias:
            scale = entry.integer_bias.scale.ravel()
            zero_point = np.zeros(scale.shape, np.int64)
            fields = {"weights": entry.integer_bias.codes, "scale": scale, "zero_point": zero_point}
            constants.append((layer.bias_at.tensor, fields))
    ops = {op.name: op for op in network.ops}
    for constant in plan.constants:
        assert constant.grid and constant.codes is not None
        fields = _grid_fields(constant.grid) | {"weights": constant.codes}
        constants.append((ops[constant.op].inputs[constant.index], fields))
    return dump | _named_apart(constants)


def dump_of_rounded_floats(network: Network, plan: Plan, ranges: Mapping[str, tuple[float, float]]) -> Dump:
    """The plan's weights as the floats that their codes stand for, and the range recorded for each activation."""
    weights = [
        (layer.weight_name, _weight_fields(layer, entry, as_floats=True))
        for layer, entry in _quantized_layers(network, plan)
    ]
    dump = _float_dump(network) | _named_apart(weights)
    for name, (low, high) in ranges.items():
        dump[name] = {"min": np.array([low], np.float32), "max": np.array([high], np.float32)}
    return dump


def save_dump(dump: Dump, path: PathLike) -> None:
    import h5py

    # HDF5 cannot close a file on a full disk, so the file is built in memory.
    with h5py.File.in_memory() as file:
        for name, fields in dump.items():
            plain = name.replace("/", "_")
            group = plain
            while group in file:
                group += "_"
            if group != plain and fields:
                warn(f"Another tensor has the name {plain!r} in the dump, so {name!r} is stored as {group!r}.")
            file.create_group(group).update(fields)
        file.flush()
        image = file.id.get_file_image()
    with atomic_write(path) as temporary:
        temporary.write_bytes(image)


def _float_dump(network: Network) -> Dump:
    dump: Dump = {name: {} for name in (*network.inputs, *network.producer)}
    for name, constant in network.constants.items():
        values = constant.read()
        if values.dtype.kind in "fiub":
            dump[name] = {"weights": values}
    return dump


def _quantized_layers(network: Network, plan: Plan) -> Iterator[tuple[Layer, LayerPlan]]:
    layers = {layer.name: layer for layer in find_layers(network)}
    return ((layers[entry.name], entry) for entry in plan.layers if entry.grid)


def _weight_fields(layer: Layer, entry: LayerPlan, as_floats: bool) -> Fields:
    assert entry.grid and entry.codes is not None
    matrix = entry.grid.dequantize(entry.codes) if as_floats else entry.codes
    axis = layer.axis if entry.grid.scheme.granularity == "channel" else 0
    return _grid_fields(entry.grid, axis or 0) | {"weights": layer.stored(matrix)}


def _grid_fields(grid: Grid, axis: int = 0) -> Fields:
    return {
        "scale": grid.scale.ravel(),
        "zero_point": grid.zero_point.ravel().astype(np.int64),
        "quantized_dimension": np.array(axis, np.int32),
    }


def _named_apart(constants: list[tuple[str, Fields]]) -> Dump:
    """A constant that its consumers need in several forms gets a numbered copy for each further one."""
    dump: Dump = {}
    for name, fields in constants:
        copy = name
        number = 0
        while copy in dump and not _are_equal(dump[copy], fields):
            number += 1
            copy = f"{name}_{number}"
        dump[copy] = fields
    return dump


def _are_equal(first: Fields, second: Fields) -> bool:
    return first.keys() == second.keys() and all(np.array_equal(first[key], second[key]) for key in first)
