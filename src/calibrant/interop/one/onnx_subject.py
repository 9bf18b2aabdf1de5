"""An ONNX model under ONE's rules. What comes of it is only a dump, with tensors in ONNX's layout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from calibrant.backends.onnx.edit import Editor, set_input
from calibrant.backends.onnx.load import load
from calibrant.backends.onnx.model import OnnxModel
from calibrant.backends.onnx.prepare import prepare
from calibrant.core.network.graph import Network
from calibrant.core.network.layers import Layer, find_layers
from calibrant.core.numerics import Grid
from calibrant.errors import CalibrantError, warn
from calibrant.graph.planning.entries import EdgeTypes, LayerPlan
from calibrant.graph.planning.plan import Plan
from calibrant.graph.planning.target import Target
from calibrant.graph.targets.one import ONE
from calibrant.interop.one.dump import Dump, Fields, named_apart, save_dump
from calibrant.interop.one.subjects import Ranges
from calibrant.support.files import PathLike, suffix_of


@dataclass(frozen=True, eq=False)
class OnnxSubject:
    """`subjects.Subject` describes its methods."""

    model: OnnxModel
    aliases: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def open(cls, model: Any) -> OnnxSubject:
        return cls(prepare(load(model)))

    @property
    def target(self) -> Target:
        return ONE

    def edge_types(self, asked: EdgeTypes, dtype: str) -> EdgeTypes:
        if asked.inputs or asked.outputs:
            raise CalibrantError(
                "An ONNX model gives only a dump, which has no inputs or outputs to convert. "
                "Leave out --input_type and --output_type, or give a .circle or .tflite model."
            )
        return asked

    def with_rounded_weights(self, plan: Plan) -> OnnxModel:
        editor = Editor(self.model.ir_model.clone())
        for layer, entry in _quantized_layers(self.model.network, plan):
            rounded = np.ascontiguousarray(_weight_fields(layer, entry, as_floats=True)["weights"])
            set_input(editor.nodes[layer.name], layer.weight_index, editor.constant(layer.weight_name, rounded))
        editor.finish()
        return replace(self.model, ir_model=editor.model)

    def rounded(self, plan: Plan, ranges: Ranges) -> _OnlyDump:
        return _OnlyDump(_dump_of_rounded_floats(self.model.network, plan, ranges))

    def quantized(self, plan: Plan, target: Target) -> _OnlyDump:
        return _OnlyDump(_dump_of_plan(self.model.network, plan))


@dataclass(frozen=True, eq=False)
class _OnlyDump:
    dump: Dump

    def save(self, path: PathLike) -> None:
        if suffix_of(path) in (".circle", ".tflite"):
            warn(f"{path} is an HDF5 dump, and no model: that takes a .circle or .tflite file as the input.")
        save_dump(self.dump, path)


def _dump_of_plan(network: Network, plan: Plan) -> Dump:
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
    return dump | named_apart(constants)


def _dump_of_rounded_floats(network: Network, plan: Plan, ranges: Ranges) -> Dump:
    """The plan's weights as the floats that their codes stand for, and the range recorded for each activation."""
    weights = [
        (layer.weight_name, _weight_fields(layer, entry, as_floats=True))
        for layer, entry in _quantized_layers(network, plan)
    ]
    dump = _float_dump(network) | named_apart(weights)
    for name, (low, high) in ranges.items():
        dump[name] = {"min": np.array([low], np.float32), "max": np.array([high], np.float32)}
    return dump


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
