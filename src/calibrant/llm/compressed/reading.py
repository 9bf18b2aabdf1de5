"""Reads a compressed-tensors folder back as float32."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.core.numerics.float_blocks import FP4, FP8, POWER_OF_TWO
from calibrant.errors import CalibrantError
from calibrant.hub import find_folder
from calibrant.llm.checkpoint.stored import tensors_of
from calibrant.llm.compressed.checking import config_differences, declared_group
from calibrant.llm.compressed.layers import Survey
from calibrant.llm.compressed.schemes import (
    FLOAT8,
    INT4,
    INT8,
    MXFP4,
    NVFP4,
    activations_in,
    fp8_for_each_token,
    in_nvfp4,
    int8_for_each_token,
    weights_in,
)
from calibrant.llm.container import ALL_ROWS, FloatCheckpoint, InputRounding, MatrixRole

FLOAT_TYPE = "none"
_STORAGES = tuple(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack"))


def signed_codes(packed: np.ndarray, bits: int) -> np.ndarray:
    """The int8 codes in rows of bytes, which hold each code plus 2 ** (bits - 1), from the lowest bits up."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    unsigned = (packed[..., np.newaxis] >> shifts) & (2**bits - 1)
    return (unsigned - np.uint8(2 ** (bits - 1))).view(np.int8).reshape(len(packed), -1)


def scaled(codes: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Levels times the scale of their group."""
    grouped = codes.reshape(*scale.shape, -1) * scale.astype(np.float32)[..., np.newaxis]
    return grouped.reshape(codes.shape)


def unpacked(packed: np.ndarray, type_name: str) -> np.ndarray:
    """The levels in rows of bytes."""
    if type_name in (INT4, INT8):
        return signed_codes(packed, int(type_name.removeprefix("int")))
    if type_name == FLOAT8:
        return packed.view(FP8).astype(np.float32)
    return np.stack([packed & 0x0F, packed >> 4], axis=-1).reshape(len(packed), -1).view(FP4).astype(np.float32)


class WrittenFolder:
    """A folder with symmetric integer or float weights, by any writer, of a known checkpoint. See `WrittenModel`.

    Args:
        path: The folder.
        found: The checkpoint's matrices.
        source: The checkpoint.
    """

    unread = None

    def __init__(self, path: Path, found: Survey, source: FloatCheckpoint) -> None:
        folder = find_folder(path, checkpoint=True)
        quantization = _checked_config(path, folder.config.get("quantization_config"))
        self._path = path
        self._shapes = source.shapes
        self._tensors = tensors_of(folder)
        others = {name: layer for name, layer in found.float_for_vllm.items() if self._type(name) != FLOAT_TYPE}
        layers = {**found.layers, **others}
        self.types = {name: self._type(name) for name in layers}
        self.input_roundings: dict[str, InputRounding] = {}
        self.differences = list(config_differences(folder, source.folder, source.config))
        for name, layer in layers.items():
            group = declared_group(quantization, layer.names)
            if not self._is_stored_as(name, group):
                self.differences.append(f"its quantization_config does not describe how {name} is stored")
            elif group and layer.role is not MatrixRole.EXPERT and (activations := activations_in(group)):
                self.input_roundings[name] = self._input_rounding(name, activations)

    def read(self, name: str, rows: slice = ALL_ROWS) -> np.ndarray:
        type_name = self._type(name)
        if type_name == FLOAT_TYPE:
            return self._array(name, rows).astype(np.float32, copy=False)
        if name in self._tensors:
            levels = self._array(name, rows).astype(np.float32)
        else:
            levels = unpacked(self._array(f"{name}_packed", rows).view(np.uint8), type_name)
        scale = self._array(f"{name}_scale", rows)
        values = scaled(levels, scale.view(POWER_OF_TWO) if type_name == MXFP4 else scale)
        return values / self._number(f"{name}_global_scale") if type_name == NVFP4 else values

    def _input_rounding(self, name: str, activations: str) -> InputRounding:
        if activations == NVFP4:
            return partial(in_nvfp4, self._number(input_scale_name(name)))
        return int8_for_each_token if activations == INT8 else fp8_for_each_token

    def _is_stored_as(self, name: str, group: Mapping[str, Any] | None) -> bool:
        declared = weights_in(group) if group else None
        if declared is None:
            return self._type(name) == FLOAT_TYPE
        type_name, group_size = declared
        groups = self._shapes[name][1] // group_size if group_size else 1
        return self._type(name) == type_name and self._tensors[f"{name}_scale"].shape[1:] == (groups,)

    def _type(self, name: str) -> str:
        shape = tuple(self._shapes[name])
        plain, packed, scale = (self._tensors.get(name + ending) for ending in ("", "_packed", "_scale"))
        if plain and plain.shape == shape:
            return FLOAT_TYPE if scale is None else FLOAT8 if plain.dtype == FP8 else INT8
        if scale and packed and packed.shape[0] == shape[0]:
            bits = packed.shape[1] * 8 * packed.dtype.itemsize // shape[1]
            if packed.dtype == np.uint8 and bits == 4:
                return NVFP4 if scale.dtype == FP8 else MXFP4
            if bits in (4, 8):
                return f"int{bits}"
        raise CalibrantError(f"{self._path} has no {name!r} of the shape {shape}. Give a folder made from this model.")

    def _array(self, name: str, rows: slice) -> np.ndarray:
        array = self._tensors[name].read()
        return array[rows] if array.ndim else array

    def _number(self, name: str) -> float:
        if name not in self._tensors:
            raise CalibrantError(f"{self._path} lacks {name!r}, which NVFP4 needs. Write it again.")
        return float(self._tensors[name].read().max())


def input_scale_name(name: str) -> str:
    """That of the global scale of a matrix's input, in NVFP4."""
    return f"{name.removesuffix('weight')}input_global_scale"


def _checked_config(path: Path, config: object) -> Mapping[str, Any]:
    """A scheme that is not read here is refused."""
    if not isinstance(config, dict) or config.get("quant_method") != "compressed-tensors":
        raise CalibrantError(f"{path} is not in the compressed-tensors format. Give the quantized model's folder.")
    groups = list((config.get("config_groups") or {}).values())
    known = (
        all((group.get("format") or config.get("format")) in _STORAGES for group in groups)
        and not (config.get("transform_config") or config.get("kv_cache_scheme"))
        and all(weights_in(group) and (activations_in(group) or not group.get("input_activations")) for group in groups)
    )
    if not known:
        raise CalibrantError(
            f"{path} uses a scheme other than symmetric int4, int8, FP8 for each row, NVFP4 or MXFP4, with activations "
            "in float, in NVFP4, or in 8 bits for each token. Calibrant reads only those: measure it in transformers."
        )
    return config
