"""A plan in the form of ONE's tensor dump: for each tensor, the fields that it has."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from calibrant.calibrators import Calibrator
from calibrant.errors import warn
from calibrant.files import PathLike, atomic_write
from calibrant.numerics import Grid
from calibrant.planning.network import Network
from calibrant.planning.placement import Placement
from calibrant.planning.plan import Plan
from calibrant.stats import Statistics

Fields = dict[str, np.ndarray]

_ONE_VALUE_PER_CHANNEL = ("InstanceNormalization", "PRelu", "RMSNormalization")
_WHOLE_NUMBERS = ("Ceil", "Floor")


class Dump:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._encoded: set[str] = set()
        self.tensors: dict[str, Fields] = {name: {} for name in (*network.inputs, *network.producer)}
        for name, constant in network.constants.items():
            if (values := constant.read()).dtype.kind in "fiub":
                self.tensors[name] = {"weights": values}

    def add_kernels(self, placement: Placement, plan: Plan, snapped: bool) -> None:
        for entry in plan.layers:
            if entry.grid and entry.codes is not None:
                layer = placement.layers[entry.name].layer
                values = layer.stored(entry.grid.dequantize(entry.codes) if snapped else entry.codes)
                axis = layer.axis if entry.grid.scheme.granularity == "channel" else 0
                self._encode(layer.weight_name, _fields(entry.grid, values, axis or 0))

    def add_ranges(self, placement: Placement, stats: Statistics, method: Calibrator) -> None:
        for quantizer in placement.quantizers.values():
            low, high = np.array(method.compute_range(stats[quantizer.tensor], quantizer.scheme), np.float32)[:, None]
            self.tensors[quantizer.tensor] = {"min": low, "max": high}

    def add_quantized(self, placement: Placement, plan: Plan) -> None:
        network, read_on = self._network, {}
        for activation in sorted(plan.activations, key=lambda activation: activation.readers is not None):
            grid, maker = activation.grid, network.producer.get(activation.tensor)
            assert grid
            if maker and maker.kind in _WHOLE_NUMBERS:
                grid = replace(grid, scale=np.maximum(np.rint(grid.scale), np.float32(1)))
            readers = activation.readers
            self.tensors[activation.tensor + "_Quantize" * (readers is not None)] = _fields(grid)
            for reader in [op.name for op in network.readers[activation.tensor]] if readers is None else readers:
                read_on[reader, activation.tensor] = grid
        self.add_kernels(placement, plan, snapped=False)
        for entry in plan.layers:
            layer = placement.layers[entry.name].layer if entry.grid else None
            if (
                layer
                and layer.bias_at
                and entry.grid
                and entry.bias is not None
                and (given := read_on.get((layer.name, layer.input)))
            ):
                scale = np.ravel(given.scale * entry.grid.scale)
                number = np.iinfo(np.int64 if entry.grid.scheme.dtype == "int16" else np.int32)
                codes = np.clip(
                    np.rint(entry.bias / scale.astype(np.float64)), -number.max, np.nextafter(number.max, 0)
                )
                fields = {
                    "weights": codes.astype(number.dtype),
                    "scale": scale,
                    "zero_point": np.zeros(scale.shape, np.int64),
                }
                self._encode(layer.bias_at[0].inputs[layer.bias_at[1]], fields)
        ops = {op.name: op for op in network.ops}
        for constant in plan.constants:
            op, grid = ops[constant.op], constant.grid
            assert grid
            values = network.constants[op.inputs[constant.index]].read()
            if op.kind in _ONE_VALUE_PER_CHANNEL and placement.settings[op.name].granularity == "channel":
                self._encode(op.inputs[constant.index], _lossless(values, grid))
            else:
                narrow = replace(grid, scheme=replace(grid.scheme, narrow=grid.scheme.symmetric))
                self._encode(op.inputs[constant.index], _fields(grid, narrow.quantize(values)))

    def save(self, path: PathLike) -> None:
        import h5py

        with atomic_write(path) as temporary, h5py.File(temporary, "w") as file:
            for name, fields in self.tensors.items():
                group = plain = name.replace("/", "_")
                while group in file:
                    group += "_"
                if group != plain and fields:
                    warn(f"Another tensor has the name {plain!r} in the dump, so {name!r} is stored as {group!r}.")
                file.create_group(group).update(fields)

    def _encode(self, name: str, fields: Fields) -> None:
        """A constant that its readers need in several forms is copied."""
        copy, number = name, 1
        while copy in self._encoded and not all(
            np.array_equal(v, self.tensors[copy].get(k, ())) for k, v in fields.items()
        ):
            copy, number = f"{name}_{number}", number + 1
        self._encoded.add(copy)
        self.tensors[copy] = fields


def _fields(grid: Grid, weights: np.ndarray | None = None, axis: int = 0) -> Fields:
    fields = {"scale": grid.scale.ravel(), "zero_point": grid.zero_point.ravel().astype(np.int64)}
    return (
        fields | {"quantized_dimension": np.array(axis, np.int32)} | ({} if weights is None else {"weights": weights})
    )


def _lossless(values: np.ndarray, grid: Grid) -> Fields:
    """Each value is its own scale."""
    negative, signed = values < 0, grid.scheme.format.signed
    codes: np.ndarray = np.where(negative, -1 if signed else 0, 1).astype(grid.scheme.format.storage)
    return _fields(Grid(grid.scheme, np.abs(values), negative & (not signed)), codes)
