"""Holds a quantized graph against LiteRT's quantization specification, whichever tool wrote it.

The interpreter lets many breaches pass, and NPUs and microcontrollers then compute something else.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from calibrant.backends.litert.graph import Graph, Operator, Tensor
from calibrant.backends.litert.layouts import WEIGHT_LAYOUTS, network_inputs
from calibrant.core.network.graph import Network, Op
from calibrant.graph.planning.target import Breach, Target


def breaches(graph: Graph, network: Network, target: Target) -> Iterator[Breach]:
    ops = {op.name: op for op in network.ops}
    for tensor in graph.tensors.values():
        if tensor.quantization and tensor.quantization.scale.size:
            yield from (Breach(rule, tensor.name) for rule in _tensor_rules(tensor))
    for operator in graph.operators:
        yield from (Breach(rule, operator.name) for rule in _grid_rules(graph, operator, ops[operator.name], target))
        if operator.code in WEIGHT_LAYOUTS:
            yield from (Breach(rule, operator.name) for rule in _layer_rules(graph, operator))


def _tensor_rules(tensor: Tensor) -> Iterator[str]:
    assert tensor.quantization
    if not (tensor.quantization.scale > 0).all():
        yield "positive scales"
    if tensor.data is None and tensor.quantization.scale.size > 1:
        yield "one scale for each activation"
    if tensor.type == "int16" and tensor.quantization.zero_point.any():
        yield "zero points of 0 for int16"


def _grid_rules(graph: Graph, operator: Operator, op: Op, target: Target) -> Iterator[str]:
    tensors = [graph.tensors[name] for name in (*operator.inputs, *operator.outputs) if name]
    grids = [(tensor.type, float(grid.scale), int(grid.zero_point)) for tensor in tensors if (grid := tensor.grid)]
    shares_one = op.kind in target.keeps_grid or op.kind in target.passes_grid_back
    if target.needs_equal_grids and shares_one and len(set(grids)) > 1:
        yield f"one grid for all tensors of {operator.code}"
    if grids and (fixed := target.fixed_grids.get((op.kind, grids[-1][0]))) and fixed != grids[-1][1:]:
        yield f"its fixed grid after {operator.code}"


def _layer_rules(graph: Graph, operator: Operator) -> Iterator[str]:
    given, weight, bias = (graph.tensors.get(name) for name in (*network_inputs(operator), "", "")[:3])
    if not (given and given.grid and weight and weight.quantization and weight.type == "int8" and weight.is_dense):
        return
    quantization = weight.quantization
    if quantization.zero_point.any() or weight.values().min() < -127:
        yield "weights from -127 to 127 with zero points of 0"
    if quantization.scale.size > 1 and quantization.axis != WEIGHT_LAYOUTS[operator.code].output_axis:
        yield "the scales of a weight along its output channels"
    if bias and bias.quantization and bias.quantization.scale.size == quantization.scale.size:
        expected = given.grid.scale * quantization.scale
        if not np.allclose(bias.quantization.scale, expected, rtol=1e-5, atol=0):
            yield "a bias on the product of its input's and its weight's scales"
