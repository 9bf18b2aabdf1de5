"""Qualcomm's NPUs, through ONNX Runtime's QNN provider. The limits here were found on the simulator of their HTP."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from calibrant.core.network.graph import Network, Op
from calibrant.core.network.layers import Layer
from calibrant.core.network.operators import CONTROL_FLOW, MOVERS, RESHAPING
from calibrant.core.network.qdq import QdqTensor
from calibrant.core.numerics import Grid, Scheme
from calibrant.graph.planning.placement import FixedGrid, Placement, Quantizers
from calibrant.graph.planning.target import Breach, Preferences, Target
from calibrant.graph.targets.bias import LARGEST_INT32_BIAS, int32_where_joined
from calibrant.graph.targets.strategies.everywhere import draft_everywhere

_NARROWEST_RANGE = 1e-4
_FINEST_LOG_STEP = np.float32(2**-13)  # on a grid that is twice as fine, Log gives only zeros
_SECOND_FACTOR = Scheme("int16", symmetric=True)

# The provider hands these to the CPU. Operators that it has, but whose tensors are float, run in float16 on the HTP.
_LEFT_TO_THE_CPU = frozenset(
    {
        *CONTROL_FLOW,
        *("Acos", "Acosh", "Asin", "Asinh", "Atanh", "Cosh", "Sinh"),
        *("Celu", "Erf", "Hardmax", "Shrink", "Softsign"),
        *("ReduceL1", "ReduceLogSum", "ReduceLogSumExp", "ReduceProd", "ReduceSumSquare"),
        *("Det", "GlobalLpPool", "IsInf", "MeanVarianceNormalization", "Mod", "RNN", "Trilu"),
    }
)


def _place_quantizers(placement: Placement, target: Target) -> Quantizers:
    """In a product of two uint16 activations the provider rounds the second to 8 bits. As int16 it keeps all 16."""
    settings = dict(placement.settings)
    for op in _final_joins(placement.network):
        if settings[op.name].is_auto:
            settings[op.name] = replace(settings[op.name], exclude=True)
    draft = draft_everywhere(replace(placement, settings=settings), target)
    for op in placement.network.ops:
        if op.kind != "MatMul":
            continue
        first, second = (draft.feeding(op, name) for name in op.inputs)
        if first and second and first.scheme.dtype == second.scheme.dtype == "uint16":
            draft.add(second.tensor, _SECOND_FACTOR, second.settings, op)
    return draft.finished()


def _final_joins(network: Network) -> list[Op]:
    """The Concats that only put the model's outputs together, and what rearranges those afterwards.

    They join things of unlike size, such as a detector's pixels and scores, which no one grid resolves.
    """
    final: set[Op] = set()
    for op in reversed(network.ops):
        if op.kind in (*RESHAPING, "Concat") and final.issuperset(network.consumers[op.outputs[0]]):
            final.add(op)
    joins: list[Op] = []
    for op in network.ops:
        if op in final and (op.kind == "Concat" or network.producer.get(op.input(0)) in joins):
            joins.append(op)
    return joins


def _adjust_weights(layer: Layer, scheme: Scheme) -> Scheme:
    """A ConvTranspose with groups is computed wrongly if it has a scale for each channel."""
    if layer.op.kind == "ConvTranspose" and layer.op.attributes.get("group", 1) > 1:
        return replace(scheme, granularity="tensor")
    return scheme


def _adjust_grid(producer: Op | None, grid: Grid) -> Grid:
    if producer is None or producer.kind != "Log":
        return grid
    return replace(grid, scale=np.asarray(np.maximum(grid.scale, _FINEST_LOG_STEP)))


def _check_shapes(network: Network, tensors: Sequence[QdqTensor]) -> Iterator[Breach]:
    for name in network.inputs:
        if name not in network.shapes or None in network.shapes[name]:
            yield Breach("fixed input shapes (give --data whose batches all have one shape)", name)


def _check_operators(network: Network, tensors: Sequence[QdqTensor]) -> Iterator[Breach]:
    for op in network.ops:
        if op.kind in _LEFT_TO_THE_CPU:
            yield Breach(f"a model without {op.kind}, which it leaves to the CPU", op.name)


QNN = Target(
    name="qnn",
    activations=("uint16", "uint8"),
    weights=("int8", "uint8"),
    place_quantizers=_place_quantizers,
    rewrites=("gelu", "htp", "htp activations", "float layers"),
    needs_fixed_shapes=True,
    converted_activations=(_SECOND_FACTOR.dtype,),
    adjust_weights=_adjust_weights,
    min_scales={"uint8": _NARROWEST_RANGE / 255, "uint16": _NARROWEST_RANGE / 65535, "int16": _NARROWEST_RANGE / 65535},
    needs_every_range=True,
    bias_type=int32_where_joined,
    largest_bias_code=LARGEST_INT32_BIAS,
    keeps_grid=MOVERS | {"Gather"},
    fixed_grids={("Sigmoid", "uint16"): FixedGrid(1 / 65536, 0), ("Tanh", "uint16"): FixedGrid(1 / 32768, 32768)},
    adjust_grid=_adjust_grid,
    auto=Preferences(
        rescales_by_operators=False,
        # One bit of sixteen buys room for values up to twice those that calibration saw.
        headroom={"uint16": 2.0, "int16": 2.0},
    ),
    runtime="qnn",
    checks=(_check_shapes, _check_operators),
)
