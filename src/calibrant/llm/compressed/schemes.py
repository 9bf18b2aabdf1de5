"""The types that a compressed-tensors folder's weights and activations can have, and how its config describes them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from calibrant.core.numerics.blocks import ScaledFormat
from calibrant.core.numerics.float_blocks import FP4, FP8, POWER_OF_TWO, FloatBlocks
from calibrant.core.numerics.formats import float_levels
from calibrant.core.numerics.integer_blocks import IntegerBlocks

INT4, INT8, FLOAT8, NVFP4, MXFP4 = "int4", "int8", "fp8", "nvfp4", "mxfp4"
NVFP4_BLOCK = 16
_MXFP4_BLOCK = 32

_LARGEST_FP4 = float(float_levels(FP4)[-1])
_LARGEST_FP8 = float(float_levels(FP8)[-1])
LARGEST_NVFP4 = _LARGEST_FP4 * _LARGEST_FP8  # of a value times its tensor's global scale
# Above a tensor's largest value. Weights move as they are solved, and other text may give larger inputs.
_HEADROOM = 2

_FLOAT_WEIGHTS = {
    FLOAT8: {"num_bits": 8, "strategy": "channel", "group_size": None},
    NVFP4: {"num_bits": 4, "strategy": "tensor_group", "group_size": NVFP4_BLOCK, "scale_dtype": "torch.float8_e4m3fn"},
    MXFP4: {"num_bits": 4, "strategy": "group", "group_size": _MXFP4_BLOCK, "scale_dtype": "torch.uint8"},
}
_FOR_EACH_TOKEN = {"num_bits": 8, "symmetric": True, "strategy": "token", "dynamic": True}
_ACTIVATIONS: Mapping[str, Mapping[str, Any]] = {
    INT8: {"type": "int", **_FOR_EACH_TOKEN},
    FLOAT8: {"type": "float", **_FOR_EACH_TOKEN},
    NVFP4: {"type": "float", "symmetric": True, "dynamic": "local", **_FLOAT_WEIGHTS[NVFP4]},
}
_DECIDING_KEYS = ("num_bits", "type", "symmetric", "strategy")


def weight_format(name: str, model_type: np.dtype, group_size: int | None = None) -> ScaledFormat:
    """Loaders cast a wide scale to the model's type, so it is chosen among that type's values."""
    if name in (INT4, INT8):
        return IntegerBlocks.symmetric(int(name.removeprefix("int")), group_size, scale_type=model_type.name)
    if name == FLOAT8:
        return FloatBlocks(name, FP8, None, model_type.type)
    return (
        FloatBlocks(name, FP4, NVFP4_BLOCK, FP8)
        if name == NVFP4
        else FloatBlocks(name, FP4, _MXFP4_BLOCK, POWER_OF_TWO)
    )


def global_scale(peak: float) -> float:
    """NVFP4's, for a tensor with this largest magnitude. As a power of two, it loses nothing in any float type."""
    if not 0 < peak < math.inf:
        return 1.0
    return 2.0 ** min(math.floor(math.log2(LARGEST_NVFP4 / (_HEADROOM * peak))), 60)


def config_group(weights: ScaledFormat, activations: str | None, targets: list[str]) -> dict[str, Any]:
    """The entry of `config_groups` for the layers that have these types."""
    if isinstance(weights, IntegerBlocks):
        strategy = "group" if weights.block_size else "channel"
        described = {"num_bits": weights.bits, "type": "int", "strategy": strategy, "group_size": weights.block_size}
        storage = "int-quantized" if activations else "pack-quantized"
    else:
        described = {"type": "float", **_FLOAT_WEIGHTS[weights.name]}
        storage = f"{weights.name}-pack-quantized"
        if weights.name == FLOAT8:
            storage = "float-quantized" if activations else "naive-quantized"
    return {
        "targets": targets,
        "format": storage,
        "weights": {**described, "symmetric": True, "dynamic": False},
        "input_activations": dict(_ACTIVATIONS[activations]) if activations else None,
    }


def weights_in(group: Mapping[str, Any]) -> tuple[str, int | None] | None:
    """The type and the group size that an entry of `config_groups`, by any writer, gives. None if it is unknown."""
    weights = group.get("weights") or {}
    if weights.get("symmetric") is not True or weights.get("actorder") in ("group", "dynamic", True):
        return None
    group_size = None if weights.get("strategy") == "channel" else weights.get("group_size")
    if weights.get("type") == "int":
        is_known = weights.get("num_bits") in (4, 8) and weights.get("strategy") in ("group", "channel")
        return (f"int{weights['num_bits']}", group_size) if is_known else None
    found = (weights.get("type"), weights.get("num_bits"), weights.get("strategy"), group_size)
    known = {
        ("float", each["num_bits"], each["strategy"], each["group_size"]): name for name, each in _FLOAT_WEIGHTS.items()
    }
    return (known[found], group_size) if found in known else None


def activations_in(group: Mapping[str, Any]) -> str | None:
    """The same for its activations. None also if it has none."""
    given = group.get("input_activations") or {}
    matching = (
        name for name, known in _ACTIVATIONS.items() if all(given.get(key) == known[key] for key in _DECIDING_KEYS)
    )
    return next(matching, None)


def int8_for_each_token(inputs: torch.Tensor) -> torch.Tensor:
    int8 = torch.iinfo(torch.int8)
    scale = _peaks(inputs) / ((int8.max - int8.min) / 2)
    return (inputs / scale).round_().clamp_(int8.min, int8.max).mul_(scale)


def fp8_for_each_token(inputs: torch.Tensor) -> torch.Tensor:
    scale = _peaks(inputs) / _LARGEST_FP8
    return _nearest(FP8, inputs / scale) * scale


def in_nvfp4(tensor_scale: float, inputs: torch.Tensor) -> torch.Tensor:
    """Each block's scale is found at run time. `tensor_scale` is the calibrated global one."""
    blocks = inputs.reshape(-1, NVFP4_BLOCK)
    scale = _nearest(FP8, _peaks(blocks) * (tensor_scale / _LARGEST_FP4)) / tensor_scale
    return (_nearest(FP4, blocks / torch.where(scale == 0, 1, scale)) * scale).reshape(inputs.shape)


def _peaks(rows: torch.Tensor) -> torch.Tensor:
    return rows.abs().amax(dim=-1, keepdim=True).clamp(min=torch.finfo(rows.dtype).eps)


def _nearest(element_type: type, values: torch.Tensor) -> torch.Tensor:
    levels = torch.from_numpy(float_levels(element_type)).to(values.device)
    return levels[torch.bucketize(values.contiguous(), (levels[1:] + levels[:-1]) / 2)]
