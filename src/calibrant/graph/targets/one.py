"""The rules of Samsung ONE's circle-quantizer. `calibrant one run` plans for these."""

from dataclasses import replace

import numpy as np

from calibrant.core.network.graph import Network, Op
from calibrant.core.network.layers import Layer
from calibrant.core.network.operators import RESHAPING
from calibrant.core.numerics import Grid, Scheme
from calibrant.core.recipes.settings import Settings
from calibrant.graph.planning.placement import FixedGrid, Placement, Quantizers
from calibrant.graph.planning.schemes import activation_scheme
from calibrant.graph.planning.target import Preferences, Target
from calibrant.graph.targets.strategies.everywhere import draft_everywhere

_GIVE_WHOLE_NUMBERS = ("Ceil", "Floor", "litert.FLOOR_DIV", "litert.FLOOR_MOD")
HAVE_ONE_VALUE_PER_CHANNEL = (
    "InstanceNormalization",
    "PRelu",
    "RMSNormalization",
    "litert.INSTANCE_NORM",
    "litert.RMS_NORM",
)


def _place_quantizers(placement: Placement, target: Target) -> Quantizers:
    """Every tensor is quantized, and an output of another type is converted back to the default one."""
    draft = draft_everywhere(placement, target)
    if default := activation_scheme(placement.defaults, target):
        for name in placement.network.outputs:
            if draft.on(name):
                draft.add_unused(name, default, placement.defaults)
    return draft.finished()


def _bias_type(network: Network, layer: Layer, weights: Scheme) -> type[np.integer]:
    return np.int64 if weights.dtype == "int16" else np.int32


def _adjust_grid(producer: Op | None, grid: Grid) -> Grid:
    if producer is None or producer.kind not in _GIVE_WHOLE_NUMBERS:
        return grid
    return replace(grid, scale=np.maximum(np.rint(grid.scale), np.float32(1)))


def _encode_operand(op: Op, settings: Settings, values: np.ndarray, grid: Grid) -> tuple[Grid, np.ndarray]:
    if op.kind in HAVE_ONE_VALUE_PER_CHANNEL and settings.granularity == "channel":
        return each_value_as_its_own_scale(values, grid.scheme)
    narrow = replace(grid, scheme=replace(grid.scheme, narrow=grid.scheme.symmetric))
    return narrow, narrow.quantize(values)


def each_value_as_its_own_scale(values: np.ndarray, scheme: Scheme) -> tuple[Grid, np.ndarray]:
    """The code holds only the sign. Unsigned, a negative value is the code 0 under a zero point of 1."""
    negative = values < 0
    if scheme.format.signed:
        codes = np.where(negative, -1, 1)
        zero_point = np.zeros(values.shape, np.int32)
    else:
        codes = np.where(negative, 0, 1)
        zero_point = negative.astype(np.int32)
    return Grid(scheme, np.abs(values), zero_point), codes.astype(scheme.format.storage)


ONE = Target(
    name="one",
    activations=("uint8", "int16", "none"),
    weights=("uint8", "int16", "int8", "int4"),
    place_quantizers=_place_quantizers,
    min_scales={"uint8": 1e-5, "int8": 1e-5, "int4": 1e-5, "int16": 1e-8},
    needs_every_range=True,
    bias_type=_bias_type,
    keeps_grid=RESHAPING | {"Gather", "Slice", "Split"},
    passes_grid_back=RESHAPING | {"Concat"},
    fixed_grids={
        ("Sigmoid", "uint8"): FixedGrid(1 / 256, 0),
        ("Sigmoid", "int16"): FixedGrid(1 / 32768, 0),
        ("Tanh", "uint8"): FixedGrid(2 / 256, 128),
        ("Tanh", "int16"): FixedGrid(1 / 32768, 0),
        ("Softmax", "uint8"): FixedGrid(float(np.float32(1 / 255)), 0),
        ("Softmax", "int16"): FixedGrid(float(np.float32(1 / 32767)), 0),
    },
    adjust_grid=_adjust_grid,
    encode_operand=_encode_operand,
    auto=Preferences(rescales_channels=False),
)
