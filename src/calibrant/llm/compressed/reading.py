"""Reads a compressed-tensors folder back as float32."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from calibrant.errors import CalibrantError
from calibrant.hub import find_folder
from calibrant.llm.checkpoint.activations import int8_for_each_token
from calibrant.llm.checkpoint.stored import tensors_of
from calibrant.llm.compressed.checking import config_differences, declared_scheme
from calibrant.llm.compressed.layers import EXPERTS, Survey
from calibrant.llm.container import ALL_ROWS, FloatCheckpoint, MatrixRole

FLOAT_TYPE = "none"
_STORAGES = ("pack-quantized", "int-quantized")
_WORD_BITS = 32


def signed_codes(packed: np.ndarray, bits: int) -> np.ndarray:
    """The int8 codes in rows of bytes, which hold each code plus 2 ** (bits - 1), from the lowest bits up."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    unsigned = (packed[..., np.newaxis] >> shifts) & (2**bits - 1)
    return (unsigned - np.uint8(2 ** (bits - 1))).view(np.int8).reshape(len(packed), -1)


def scaled(codes: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Signed codes times the scale of their group."""
    grouped = codes.reshape(*scale.shape, -1) * scale.astype(np.float32)[..., np.newaxis]
    return grouped.reshape(codes.shape)


class WrittenFolder:
    """A folder with symmetric int4 or int8 weights, by any writer, of a known checkpoint. See `Written`.

    Args:
        path: The folder.
        found: The checkpoint's matrices.
        source: The checkpoint.
    """

    unread = None

    def __init__(self, path: Path, found: Survey, source: FloatCheckpoint) -> None:
        folder = find_folder(path, checkpoint=True)
        self._path = path
        self._shapes = source.shapes
        self.rounds_inputs = _rounds_inputs(path, folder.config.get("quantization_config"))
        self._tensors = tensors_of(folder)
        self._stored_shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        others = {name: layer for name, layer in found.float_for_vllm.items() if self._type(name) != FLOAT_TYPE}
        layers = {**found.layers, **others}
        self.types = {name: self._type(name) for name in layers}
        linear = [name for name, layer in layers.items() if layer.role is not MatrixRole.EXPERT]
        rounding = [name for name in linear if self.rounds_inputs and self.types[name] != FLOAT_TYPE]
        self.input_roundings = dict.fromkeys(rounding, int8_for_each_token)
        self.differences = list(config_differences(folder, source.folder, source.config))
        for name, layer in layers.items():
            if not self._is_stored_as(name, declared_scheme(folder.config["quantization_config"], layer.names)):
                self.differences.append(f"its quantization_config does not describe how {name} is stored")

    def read(self, name: str, rows: slice = ALL_ROWS) -> np.ndarray:
        if self._type(name) == FLOAT_TYPE:
            return self._array(name, rows).astype(np.float32, copy=False)
        if name in self._tensors:
            codes = self._array(name, rows)
        else:
            codes = signed_codes(self._array(f"{name}_packed", rows).view(np.uint8), self._packed_bits(name))
        return scaled(codes, self._array(f"{name}_scale", rows))

    def _is_stored_as(self, name: str, scheme: tuple[int, int | None] | None) -> bool:
        if scheme is None:
            return self._type(name) == FLOAT_TYPE
        bits, group_size = scheme
        groups = self._shapes[name][1] // group_size if group_size else 1
        return self._type(name) == f"int{bits}" and self._stored_shapes[f"{name}_scale"][1:] == (groups,)

    def _type(self, name: str) -> str:
        shape = tuple(self._shapes[name])
        has_scale = f"{name}_scale" in self._tensors
        if self._stored_shapes.get(name) == shape:
            return "int8" if has_scale else FLOAT_TYPE
        packed = self._stored_shapes.get(f"{name}_packed")
        if has_scale and packed and packed[0] == shape[0] and self._packed_bits(name) in (4, 8):
            return f"int{self._packed_bits(name)}"
        raise CalibrantError(f"{self._path} has no {name!r} of the shape {shape}. Give a folder made from this model.")

    def _packed_bits(self, name: str) -> int:
        return self._stored_shapes[f"{name}_packed"][1] * _WORD_BITS // self._shapes[name][1]

    def _array(self, name: str, rows: slice) -> np.ndarray:
        array = self._tensors[name].read()
        return array[rows] if array.ndim else array


def _rounds_inputs(path: Path, config: object) -> bool:
    """Whether the layers round their inputs. A scheme that is not read here is refused."""
    if not isinstance(config, dict) or config.get("quant_method") != "compressed-tensors":
        raise CalibrantError(f"{path} is not in the compressed-tensors format. Give the quantized model's folder.")
    groups = list((config.get("config_groups") or {}).values())
    inputs = [group["input_activations"] for group in groups if group.get("input_activations")]
    weights = [group.get("weights") or {} for group in groups]
    known = (
        all((group.get("format") or config.get("format")) in _STORAGES for group in groups)
        and not (config.get("transform_config") or config.get("kv_cache_scheme"))
        and len(inputs) in (0, sum(group.get("targets") != [f"re:{EXPERTS}"] for group in groups))
        and all(_is_symmetric(scheme, (4, 8), ("group", "channel")) for scheme in weights)
        and all(scheme.get("actorder") not in ("group", "dynamic", True) for scheme in weights)
        and all(_is_symmetric(scheme, (8,), ("token",)) for scheme in inputs)
    )
    if not known:
        raise CalibrantError(
            f"{path} uses a scheme other than symmetric W4A16, W8A16 or W8A8 with a scale for each token. "
            "Calibrant reads only those: measure it in transformers."
        )
    return bool(inputs)


def _is_symmetric(scheme: Mapping[str, object], bits: tuple[int, ...], strategies: tuple[str, ...]) -> bool:
    is_integer = scheme.get("type") == "int" and scheme.get("num_bits") in bits
    return is_integer and scheme.get("symmetric") is True and scheme.get("strategy") in strategies
