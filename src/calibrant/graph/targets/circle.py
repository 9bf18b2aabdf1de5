"""Circle files, for Samsung ONE's runtimes and compilers.

`ONE_FOR_FILES` applies circle-quantizer's rules to the operators of a .circle or .tflite file. `CIRCLE`, the target of
`quantize`, keeps ONE's types and grids, and leaves the choice of ranges to "auto".
"""

from dataclasses import replace

import numpy as np

from calibrant.core.network.graph import Network, Op
from calibrant.core.network.layers import BIAS_INDEX, Layer
from calibrant.core.network.operators import CONTROL_FLOW
from calibrant.core.numerics import Grid
from calibrant.core.recipes.settings import Settings
from calibrant.errors import CalibrantError
from calibrant.graph.planning.placement import Placement, Quantizers
from calibrant.graph.planning.schemes import activation_format, weight_format
from calibrant.graph.planning.target import Preferences, Target
from calibrant.graph.targets.bias import LARGEST_INT32_BIAS
from calibrant.graph.targets.litert import LITERT
from calibrant.graph.targets.one import HAVE_ONE_VALUE_PER_CHANNEL, ONE, each_value_as_its_own_scale
from calibrant.graph.targets.strategies.circle import (
    PAD_WITH_LOWEST,
    fused_in_file,
    quantize_circle,
    widened_between_layers,
)
from calibrant.graph.targets.strategies.everywhere import usually_inside_kernels

# ONE quantizes these too, besides all that LiteRT has integer kernels for.
_BEYOND_LITERT = frozenset(
    {
        *("Ceil", "Cos", "Div", "Exp", "Floor", "Log", "Neg", "Pow", "Sin", "Sqrt", "Sum", "TopK", "Where"),
        *("litert.CUMSUM", "litert.FLOOR_DIV", "litert.FLOOR_MOD", "litert.ROUND", "litert.SELECT"),
        *("litert.INSTANCE_NORM", "litert.LOCAL_RESPONSE_NORMALIZATION", "litert.RMS_NORM"),
        *("litert.BATCH_MATMUL", "litert.GATHER", "litert.L2_POOL_2D", "litert.ONE_HOT", "litert.REVERSE_V2"),
        PAD_WITH_LOWEST,
    }
)
_KEEP_GRID = {
    "litert.GATHER",
    "litert.SPLIT",
    "litert.STRIDED_SLICE",
    "litert.TRANSPOSE",
    "litert.UNPACK",
    PAD_WITH_LOWEST,
}


def _why_float(network: Network, op: Op) -> str | None:
    in_litert = LITERT.why_float(network, op)
    if in_litert is None or op.kind in _BEYOND_LITERT:
        return None
    return in_litert if op.kind in CONTROL_FLOW else f"{op.attributes['code']} is not quantized in Circle files"


def _missing_kernel(layer: Layer) -> str | None:
    return "a bias that is computed" if layer.op.input(BIAS_INDEX) and layer.bias is None else None


def _place_as_one_does(placement: Placement, target: Target) -> Quantizers:
    return quantize_circle(placement, target, fused_in_file(placement.network))


def _encode_as_one_does(op: Op, settings: Settings, values: np.ndarray, grid: Grid) -> tuple[Grid, np.ndarray]:
    if not _is_vector(values):
        settings = replace(settings, granularity="tensor")
    return ONE.encode_operand(op, settings, values, grid)


def _is_vector(values: np.ndarray) -> bool:
    """Whether it varies along its last axis only, so that it can have a scale for each channel."""
    return values.shape[-1:] == (values.size,)


ONE_FOR_FILES = replace(
    ONE,
    backend="litert",
    place_quantizers=_place_as_one_does,
    per_tensor_weights=frozenset({"MatMul"}),
    missing_kernel=_missing_kernel,
    why_float=_why_float,
    keeps_grid=ONE.keeps_grid | _KEEP_GRID,
    passes_grid_back=ONE.passes_grid_back | {"litert.ONE_HOT", "litert.PACK", "litert.PADV2"},
    encode_operand=_encode_as_one_does,
)


def _place_quantizers(placement: Placement, target: Target) -> Quantizers:
    """A layer before a RELU of its own writes on that RELU's grid, which wastes no codes on negative values."""
    for settings in (placement.defaults, *placement.settings.values()):
        _refuse_other_schemes(settings, target)
    inside_kernels = fused_in_file(placement.network) | usually_inside_kernels(placement)
    return quantize_circle(widened_between_layers(placement, target), target, inside_kernels)


def _refuse_other_schemes(settings: Settings, target: Target) -> None:
    weights = weight_format(settings, target)
    if settings.granularity == "block" or settings.block_size:
        raise CalibrantError("circle has no weights in blocks. Give --granularity channel.")
    if weights != "uint8" and settings.granularity == "tensor":
        raise CalibrantError(f"circle takes {weights} weights per channel only. Give --granularity channel.")
    if weights != "uint8" and settings.symmetric_weights is False:
        raise CalibrantError(f"circle takes symmetric {weights} weights only. Leave out the affine setting.")
    if settings.symmetric_activations is False and activation_format(settings, target) == "int16":
        raise CalibrantError("circle takes symmetric int16 activations only. Leave out the affine setting.")


def _encode_operand(op: Op, settings: Settings, values: np.ndarray, grid: Grid) -> tuple[Grid, np.ndarray]:
    """As ONE does, but a zero gets a positive scale, and an exponent stays exact: Pow needs that for negative bases."""
    is_per_channel = op.kind in HAVE_ONE_VALUE_PER_CHANNEL and settings.granularity != "tensor" and _is_vector(values)
    is_exponent = op.kind == "Pow" and values.size == 1
    if not (is_per_channel or is_exponent):
        return ONE.encode_operand(op, replace(settings, granularity="tensor"), values, grid)
    grid, codes = each_value_as_its_own_scale(values, grid.scheme)
    is_zero = values == 0
    return replace(grid, scale=np.where(is_zero, np.float32(1), grid.scale)), np.where(is_zero, 0, codes)


CIRCLE = replace(
    ONE_FOR_FILES,
    name="circle",
    weights=("uint8", "int16", "int8"),
    paired_weights={"uint8": ("uint8",), "int16": ("int16",), "none": ("int8", "int16")},
    place_quantizers=_place_quantizers,
    largest_bias_code=LARGEST_INT32_BIAS,
    # Pools, padding and the like may have grids of their own in ONE, but not every kernel can then rescale.
    keeps_grid=ONE_FOR_FILES.keeps_grid | LITERT.keeps_grid | {"litert.REVERSE_V2"},
    encode_operand=_encode_operand,
    auto=Preferences(
        # One bit of sixteen buys room for values up to twice those that calibration saw.
        headroom={"int16": 2.0},
        stays_integer=True,
    ),
)
