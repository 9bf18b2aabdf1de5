"""The models that ONE's tools hand to one another, as graphs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from calibrant.backends.litert.circle.conventions import CONVERSION_SUFFIXES, name_in_file, without_unused_conversions
from calibrant.backends.litert.circle.simulation import dequantized
from calibrant.backends.litert.editing import LiteRtEditor
from calibrant.backends.litert.graph import Graph, Operator, Quantization, Subgraph, Tensor
from calibrant.backends.litert.layouts import WEIGHT_LAYOUTS, file_position
from calibrant.backends.litert.write.constants import Constants
from calibrant.core.network.graph import Network
from calibrant.core.network.layers import find_layers
from calibrant.core.numerics import FORMATS
from calibrant.graph.planning.plan import Plan


def with_rounded_weights(graph: Graph, network: Network, plan: Plan) -> Graph:
    """Each weight holds the floats that its codes stand for. It carries its grid, which ONE's last step reuses."""
    editor = LiteRtEditor(graph)
    constants = Constants(editor)
    layers = {layer.name: layer for layer in find_layers(network)}
    entries = {entry.name: entry for entry in plan.layers if entry.grid}

    def build(subgraph: Subgraph) -> None:
        for operator in subgraph.operators:
            if operator.name in entries and operator.code in WEIGHT_LAYOUTS:
                layer = layers[operator.name]
                operator = constants.weight(operator, layer, entries[operator.name], as_floats=False)
                codes = editor.tensors[operator.inputs[file_position(operator, layer.weight_index)]]
                if codes.type in FORMATS:  # or else an earlier layer shares it
                    editor.put(_as_floats(codes))
            editor.append(operator)

    return editor.rebuilt(build)


def with_ranges(graph: Graph, ranges: Mapping[str, tuple[float, float]]) -> Graph:
    """As record-minmax leaves it."""
    tensors = dict(graph.tensors)
    for name, (low, high) in ranges.items():
        bounds = {"min": np.array([low], np.float32), "max": np.array([high], np.float32)}
        only_range = Quantization(np.zeros(0, np.float32), np.zeros(0, np.int64), fields=bounds)
        tensors[name] = replace(tensors[name], quantization=only_range)
    return replace(graph, tensors=tensors)


def as_one_writes_it(written: Graph, original: Graph) -> Graph:
    """With ONE's names, and no chains of conversions. `written` was made from `original`, which was prepared.

    An operator's outputs and constants keep their names whatever their types. A conversion's output is named after
    its input, as in "x_Quantize", even where it is an output of the model.
    """
    editor = LiteRtEditor(written)
    originals = {operator.name: operator for operator in original.operators}
    names_in_file = _names_in_file(written, original)

    def name(tensor: str, wanted: str) -> None:
        editor.put(replace(editor.tensors[tensor], stored_name=wanted.encode()))

    def with_old_names(operator: Operator, before: Operator) -> Operator:
        # The writer gives a bias of zeros to an int16 layer that has none, which only LiteRT's kernels need.
        inputs = tuple(old and new for new, old in zip(operator.inputs, before.inputs, strict=False))
        for new, old in zip(inputs, before.inputs, strict=True):
            if new and editor.tensors[new].data is not None:
                name(new, names_in_file[old])
        for new, old in zip(operator.outputs, before.outputs, strict=True):
            if new:
                name(new, names_in_file[old])
        return replace(operator, inputs=inputs)

    def build(subgraph: Subgraph) -> None:
        for operator in _without_chains(subgraph):
            if operator.name in originals:
                operator = with_old_names(operator, originals[operator.name])
            else:
                source = editor.tensors[operator.inputs[0]]
                name(operator.outputs[0], name_in_file(source) + CONVERSION_SUFFIXES[operator.code])
            editor.append(operator)

    return editor.rebuilt(build)


def _names_in_file(written: Graph, original: Graph) -> dict[str, str]:
    """Those of the original's tensors. An operator that has its activation function back gives that one's output."""
    names = {name: name_in_file(tensor) for name, tensor in original.tensors.items()}
    remaining = {operator.name for operator in written.operators}
    for function in original.operators:
        if function.was_fused and function.name not in remaining:
            names[function.inputs[0]] = names[function.outputs[0]]
    return names


def _without_chains(subgraph: Subgraph) -> list[Operator]:
    """A QUANTIZE that follows another reads that one's input."""
    sources: dict[str, str] = {}
    operators = []
    for operator in subgraph.operators:
        if operator.code == "QUANTIZE":
            sources[operator.outputs[0]] = sources.get(operator.inputs[0], operator.inputs[0])
            operator = operator.with_input(0, sources[operator.outputs[0]])
        operators.append(operator)
    return without_unused_conversions(operators, subgraph)


def _as_floats(codes: Tensor) -> Tensor:
    quantization = codes.quantization
    assert quantization
    number = FORMATS[codes.type]
    lowest = -number.highest if number.signed else number.lowest
    bounds = {
        "min": ((lowest - quantization.zero_point) * quantization.scale).astype(np.float32),
        "max": ((number.highest - quantization.zero_point) * quantization.scale).astype(np.float32),
    }
    return Tensor.constant(codes.name, dequantized(codes), replace(quantization, fields=bounds))
