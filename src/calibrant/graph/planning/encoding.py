"""The codes that follow from a plan's grids: those of biases, and of other constants. Writers only copy them."""

from dataclasses import replace

import numpy as np

from calibrant.core.network.graph import Network
from calibrant.core.network.layers import Layer, find_layers
from calibrant.core.numerics import Grid
from calibrant.graph.planning.entries import ConstantPlan, IntegerBias, LayerPlan, Mode
from calibrant.graph.planning.plan import Plan
from calibrant.graph.planning.target import Target


def with_all_codes(plan: Plan, network: Network, target: Target) -> Plan:
    """The plan with the codes that it lacks. A plan of format version 1 lacks all of these."""
    layers = {layer.name: layer for layer in find_layers(network)}
    entries = []
    for entry in plan.layers:
        if entry.mode is Mode.STATIC and entry.integer_bias is None:
            entry = replace(entry, integer_bias=_integer_bias(plan, network, target, layers[entry.name], entry))
        entries.append(entry)
    constants = [_with_codes(network, constant) for constant in plan.constants]
    return replace(plan, layers=entries, constants=constants)


def _integer_bias(plan: Plan, network: Network, target: Target, layer: Layer, entry: LayerPlan) -> IntegerBias | None:
    input_grid = _input_grid(plan, layer)
    if entry.bias is None or entry.grid is None or input_grid is None:
        return None
    dtype = target.bias_type(network, layer, entry.grid.scheme)
    if dtype is None:
        return None
    scale = np.asarray(input_grid.scale * entry.grid.scale)
    steps = np.rint(entry.bias.astype(np.float64) / scale)
    limit = np.nextafter(np.iinfo(dtype).max, 0)  # as a float64, the largest int64 rounds up and out of range
    return IntegerBias(scale, np.clip(steps, -limit, limit).astype(dtype))


def _input_grid(plan: Plan, layer: Layer) -> Grid | None:
    """That of the layer's own quantizer, or else of the one for all consumers."""
    common = None
    for activation in plan.activations:
        if activation.tensor != layer.input:
            continue
        if activation.consumers is None:
            common = activation.grid
        elif layer.name in activation.consumers:
            return activation.grid
    return common


def _with_codes(network: Network, constant: ConstantPlan) -> ConstantPlan:
    if constant.grid is None or constant.codes is not None:
        return constant
    op = next(op for op in network.ops if op.name == constant.op)
    values = network.constants[op.inputs[constant.index]].read()
    return replace(constant, codes=constant.grid.quantize(values))
