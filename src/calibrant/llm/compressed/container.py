"""Lays a checkpoint out as a compressed-tensors folder, and writes it."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeGuard

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from calibrant.core.numerics.blocks import BlockFormat, BlockMatrix, ScaledFormat
from calibrant.core.numerics.float_blocks import FP8, FloatBlocks
from calibrant.core.stats import as_float32
from calibrant.errors import CalibrantError, warn
from calibrant.hub import model_card, write_folder
from calibrant.llm.compressed import GROUP_SIZES
from calibrant.llm.compressed.config import quantization_config
from calibrant.llm.compressed.in_vllm import family_warning
from calibrant.llm.compressed.layers import survey
from calibrant.llm.compressed.reading import FLOAT_TYPE, WrittenFolder, input_scale_name, scaled, unpacked
from calibrant.llm.compressed.schemes import FLOAT8, INT4, INT8, MXFP4, NVFP4, NVFP4_BLOCK, global_scale, weight_format
from calibrant.llm.compressed.stacked import GUARD, GUARD_VALUE
from calibrant.llm.container import ALL_ROWS, FloatCheckpoint, MatrixRole, Slot, StorageType
from calibrant.llm.shards import Shards
from calibrant.llm.streaming import Pending, file_size, write_file
from calibrant.llm.tensors import check_types, float_tensor, pack_slot, row_chunks

_WORD_BITS = 32
# transformers 5.27 reads these families' weights as it loads them, so they cannot stay packed until the first call.
_READING_WEIGHTS_ON_LOADING = ("falcon", "gpt_bigcode", "mamba2", "recurrent_gemma", "rwkv", "xlstm")


class CompressedContainer:
    """A compressed-tensors folder for one checkpoint. See `Container`.

    Args:
        source: The checkpoint.
        activations: The type that the layers' inputs are rounded to at run time, if any. The weights have it too.
        group_size: How many integers share a scale. By default int8 has one scale for each row, and int4 has the
            largest groups that divide every layer.
    """

    float_type = FLOAT_TYPE
    facts = ()

    def __init__(self, source: FloatCheckpoint, activations: str | None, group_size: int | None) -> None:
        if activations and group_size:
            scales = f"each {NVFP4_BLOCK} weights" if activations == NVFP4 else "each row"
            raise CalibrantError(
                f"With {activations} activations, vLLM takes one scale for {scales}. Leave the block size out."
            )
        self._source = source
        self._activations = activations
        self._global_scales: dict[str, float] = {}
        self._survey = survey(source, is_packed=activations in (None, NVFP4))
        self.left_in_float = self._survey.left_in_float
        if not self._survey.layers:
            reasons = "; ".join(sorted(set(self.left_in_float.values())))
            raise CalibrantError(
                f"compressed-tensors can hold none of the matrices of {source.folder.name} ({reasons}). "
                "Write the model as ONNX, with --target onnxruntime."
            )
        int4_groups = _dividing_group(group_size, {source.shapes[name][1] for name in self._survey.layers})
        self._group_sizes = {INT4: int4_groups, INT8: group_size}
        self.slots = {name: self._slot(name) for name in self._survey.layers}
        if message := family_warning(source.config):
            warn(message)
        if activations and any(slot.role is MatrixRole.EXPERT for slot in self.slots.values()):
            warn(
                f"The experts get {activations} weights and keep float activations, since transformers rounds none of "
                "theirs."
            )

    def loader(self, types: Mapping[str, str]) -> str:
        arguments = ["{text}"]
        if {NVFP4, MXFP4} & set(types.values()):  # transformers unpacks them to this type, whatever the model's is
            arguments.append('dtype="bfloat16"')
        is_packed = self._activations in (None, NVFP4) and not set(types.values()) <= {FLOAT8, FLOAT_TYPE}
        if is_packed and self._source.config.model_type in _READING_WEIGHTS_ON_LOADING:
            arguments.append("quantization_config=transformers.CompressedTensorsConfig(dequantize=True)")
        if self._needs_load_compressed(types):
            return f"calibrant.torch.load_compressed({', '.join(arguments)})"
        return f"transformers.AutoModelForCausalLM.from_pretrained({', '.join(arguments)})"

    def size(self, types: Mapping[str, str]) -> int:
        return file_size(self._tensors(Shards(Path()), self._formats(types)))

    def number_format(self, name: str, type_name: str) -> BlockFormat | None:
        number = self.slots[name].options[type_name].format
        return replace(number, global_scale=self._global_scale(name)) if _is_nvfp4(number) else number

    def float_rows(self, name: str, rows: slice = ALL_ROWS) -> np.ndarray:
        return self._source.read(name, rows)

    def store(self, shards: Shards, name: str, matrices: Iterable[BlockMatrix]) -> None:
        shards.put(name, *pack_slot(self.slots[name], matrices, with_scales=True))

    def restore(self, shards: Shards, name: str, rows: slice = ALL_ROWS) -> np.ndarray:
        levels = unpacked(shards.get(name, "packed", rows), shards.stored_type(name))
        return scaled(levels, shards.get(name, "scale", rows))

    def finish(self, shards: Shards, types: Mapping[str, str], path: Path, evidence: str = "") -> None:
        formats = self._formats(types)
        for name in formats:
            shards.require(name, types[name])
        folder = self._source.folder
        config = dict(self._source.config_json)
        if self._needs_load_compressed(types):
            config[GUARD] = GUARD_VALUE
        if formats:
            config["quantization_config"] = quantization_config(self._survey, formats, self._activations)
        with write_folder(path, folder, model_card(folder, evidence or "Not measured.")) as staged:
            (staged / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
            write_file(staged / "model.safetensors", self._tensors(shards, formats))

    def open(self, path: Path) -> WrittenFolder:
        return WrittenFolder(path, self._survey, self._source)

    def _needs_load_compressed(self, types: Mapping[str, str]) -> bool:
        experts = {types[name] for name, slot in self.slots.items() if slot.role is MatrixRole.EXPERT}
        return self._survey.needs_stacking_rules or NVFP4 in experts

    def _slot(self, name: str) -> Slot:
        layer = self._survey.layers[name]
        shape = tuple(self._source.shapes[name])
        dtype = self._source.dtypes[name]
        options = {}
        for type_name in [self._activations] if self._activations else [INT4, INT8, NVFP4, MXFP4, FLOAT8]:
            number = weight_format(type_name, dtype, self._group_sizes.get(type_name))
            # The floats need kernels that not every GPU has.
            is_mixed = type_name in (INT4, INT8, self._activations)
            options[type_name] = StorageType(number.nbytes(shape), number, is_mixed=is_mixed)
        # transformers loads a quantized model's separate experts only if they are packed.
        if layer.role is not MatrixRole.EXPERT:
            options[FLOAT_TYPE] = StorageType(math.prod(shape) * dtype.itemsize, None)
        return Slot(name, shape, layer.role, options, layer.fused)

    def _formats(self, types: Mapping[str, str]) -> dict[str, ScaledFormat]:
        """The format of each slot that is quantized."""
        check_types(self.slots, types)
        chosen = {name: slot.options[types[name]].format for name, slot in self.slots.items()}
        return {name: scheme for name, scheme in chosen.items() if isinstance(scheme, ScaledFormat)}

    def _tensors(self, shards: Shards, formats: Mapping[str, ScaledFormat]) -> list[Pending]:
        source = self._source
        tensors = []
        for name, shape in source.shapes.items():
            dtype = source.dtypes[name]
            if name in formats:
                tensors += self._quantized(shards, name, formats[name])
            elif name not in self._survey.repeated:
                tensors.append(Pending(name, tuple(shape), dtype, partial(float_tensor, source, shards, name, dtype)))
        return tensors

    def _quantized(self, shards: Shards, name: str, number: ScaledFormat) -> list[Pending]:
        """The tensors that stand for one matrix."""
        rows, columns = shape = self.slots[name].shape
        scales = (rows, columns // (number.block_size or columns))
        rounds_inputs = self._activations and self.slots[name].role is not MatrixRole.EXPERT
        packed, scale = (partial(shards.get, name, key) for key in ("packed", "scale"))
        if isinstance(number, FloatBlocks) and number.name in (NVFP4, MXFP4):
            tensors = [_pending(f"{name}_packed", (rows, columns // 2), np.uint8, packed)]
            if number.name == MXFP4:
                return [
                    *tensors,
                    _pending(
                        f"{name}_scale", scales, np.uint8, lambda: scale().astype(number.scale_type).view(np.uint8)
                    ),
                ]
            tensors += [
                _pending(f"{name}_scale", scales, FP8, lambda: scale() * self._global_scale(name)),
                _pending(f"{name}_global_scale", (1,), np.float32, lambda: [self._global_scale(name)]),
            ]
            input_scale = _pending(
                input_scale_name(name), (1,), np.float32, lambda: [global_scale(shards.input_peak(name) or 0)]
            )
            return [*tensors, input_scale] if rounds_inputs else tensors

        wide_scale = _pending(f"{name}_scale", scales, self._source.dtypes[name], scale)
        if number.name == FLOAT8:
            return [wide_scale, _pending(name, shape, FP8, lambda: packed().view(FP8))]
        if rounds_inputs:
            return [wide_scale, _pending(name, shape, np.int8, lambda: unpacked(packed(), INT8))]
        words = columns * int(number.name.removeprefix("int")) // _WORD_BITS
        return [
            wide_scale,
            _pending(f"{name}_packed", (rows, words), "<i4", lambda: packed().view("<i4")),
            _pending(f"{name}_shape", (2,), "<i8", lambda: shape),
        ]

    def _global_scale(self, name: str) -> float:
        """vLLM keeps one for all the matrices that it joins."""
        joined = _joined_as(self.slots[name])
        if joined not in self._global_scales:
            chunks = (
                self.float_rows(each.name, rows) for each in self._joined[joined] for rows in row_chunks(each.shape)
            )
            self._global_scales[joined] = global_scale(max(float(np.abs(as_float32(chunk)).max()) for chunk in chunks))
        return self._global_scales[joined]

    @cached_property
    def _joined(self) -> Mapping[str, list[Slot]]:
        joined: dict[str, list[Slot]] = {}
        for slot in self.slots.values():
            joined.setdefault(_joined_as(slot), []).append(slot)
        return joined


def _joined_as(slot: Slot) -> str:
    """All experts share a type, but only the matrices of one are joined."""
    return slot.name.rsplit(".", 2)[0] if slot.role is MatrixRole.EXPERT else slot.fused


def _is_nvfp4(number: BlockFormat | None) -> TypeGuard[FloatBlocks]:
    return isinstance(number, FloatBlocks) and number.name == NVFP4


def _pending(name: str, shape: tuple[int, ...], dtype: DTypeLike, values: Callable[[], ArrayLike]) -> Pending:
    return Pending(name, shape, np.dtype(dtype), lambda: np.asarray(values()).astype(dtype, copy=False))


def _dividing_group(wanted: int | None, widths: set[int]) -> int:
    """The wanted group size, or the largest, among those that divide the inputs of every layer."""
    dividing = [size for size in GROUP_SIZES if all(width % size == 0 for width in widths)]
    if wanted is None:
        return max(dividing)
    if wanted not in dividing:
        raise CalibrantError(
            f"Groups of {wanted} do not divide this model's rows of {', '.join(map(str, sorted(widths)))} weights. "
            f"Use a block size of {' or '.join(map(str, dividing))}."
        )
    return wanted
