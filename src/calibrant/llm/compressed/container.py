"""Lays a checkpoint out as a compressed-tensors folder, and writes it."""

import json
import math
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from calibrant.core.numerics.blocks import BlockMatrix
from calibrant.core.numerics.integer_blocks import IntegerBlocks
from calibrant.errors import CalibrantError, warn
from calibrant.hub import model_card, write_folder
from calibrant.llm.compressed import GROUP_SIZES
from calibrant.llm.compressed.config import quantization_config
from calibrant.llm.compressed.in_vllm import family_warning
from calibrant.llm.compressed.layers import survey
from calibrant.llm.compressed.reading import FLOAT_TYPE, WrittenFolder, scaled, signed_codes
from calibrant.llm.compressed.stacked import GUARD, GUARD_VALUE
from calibrant.llm.compressed.streaming import Pending, file_size, write_file
from calibrant.llm.container import ALL_ROWS, FloatCheckpoint, MatrixRole, Slot, StorageType
from calibrant.llm.shards import Shards
from calibrant.llm.tensors import check_types, float_tensor, pack_slot

_WORD_BITS = 32


class CompressedContainer:
    """A compressed-tensors folder for one checkpoint. See `Container`.

    Args:
        source: The checkpoint.
        rounds_inputs: Write W8A8: the layers' inputs are rounded to int8 at run time, with a scale for each token.
        group_size: How many weights share a scale. By default int8 has one scale for each row, and int4 has the
            largest groups that divide every layer.
    """

    float_type = FLOAT_TYPE
    facts = ()

    def __init__(self, source: FloatCheckpoint, rounds_inputs: bool, group_size: int | None) -> None:
        if rounds_inputs and group_size:
            raise CalibrantError("With int8 activations, vLLM takes one scale for each row. Leave the block size out.")
        self._source = source
        self._rounds_inputs = rounds_inputs
        self._survey = survey(source, is_packed=not rounds_inputs)
        self.tied = self._survey.tied
        self.loader = "load_compressed" if self._survey.needs_stacking_rules else None
        self.left_in_float = self._survey.left_in_float
        if not self._survey.layers:
            reasons = "; ".join(sorted(set(self.left_in_float.values())))
            raise CalibrantError(
                f"compressed-tensors can hold none of the matrices of {source.folder.name} ({reasons}). "
                "Write the model as ONNX, with --target onnxruntime."
            )
        int4_groups = _dividing_group(group_size, {source.shapes[name][1] for name in self._survey.layers})
        self._group_sizes = {8: group_size} if rounds_inputs else {4: int4_groups, 8: group_size}
        self.slots = {name: self._slot(name) for name in self._survey.layers}
        if message := family_warning(source.config):
            warn(message)
        if rounds_inputs and any(slot.role is MatrixRole.EXPERT for slot in self.slots.values()):
            warn("The experts get int8 weights and keep float activations, since transformers loads no W8A8 experts.")

    def size(self, types: Mapping[str, str]) -> int:
        return file_size(self._tensors(Shards(Path()), self._formats(types)))

    def float_rows(self, name: str, rows: slice = ALL_ROWS) -> np.ndarray:
        return self._source.read(name, rows)

    def store(self, shards: Shards, name: str, matrices: Iterable[BlockMatrix]) -> None:
        shards.put(name, *pack_slot(self.slots[name], matrices, with_scales=True))

    def restore(self, shards: Shards, name: str, rows: slice = ALL_ROWS) -> np.ndarray:
        bits = int(shards.stored_type(name).removeprefix("int"))
        return scaled(signed_codes(shards.get(name, "packed", rows), bits), shards.get(name, "scale", rows))

    def finish(self, shards: Shards, types: Mapping[str, str], path: Path, evidence: str = "") -> None:
        formats = self._formats(types)
        for name in formats:
            shards.require(name, types[name])
        folder = self._source.folder
        config = dict(self._source.config_json)
        if self._survey.needs_stacking_rules:
            config[GUARD] = GUARD_VALUE
        if formats:
            config["quantization_config"] = quantization_config(self._survey, formats, self._rounds_inputs)
        with write_folder(path, folder, model_card(folder, evidence or "Not measured.")) as staged:
            (staged / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
            write_file(staged / "model.safetensors", self._tensors(shards, formats))

    def open(self, path: Path) -> WrittenFolder:
        return WrittenFolder(path, self._survey, self._source)

    def _slot(self, name: str) -> Slot:
        layer = self._survey.layers[name]
        shape = tuple(self._source.shapes[name])
        dtype = self._source.dtypes[name]
        options = {}
        for bits, group_size in self._group_sizes.items():
            # Loaders cast the scales to the model's type, so they are chosen among its values.
            scheme = IntegerBlocks.symmetric(bits, group_size, scale_type=dtype.name)
            options[scheme.name] = StorageType(scheme.nbytes(shape), scheme)
        # transformers loads a quantized model's separate experts only if they are packed.
        if layer.role is not MatrixRole.EXPERT:
            options[FLOAT_TYPE] = StorageType(math.prod(shape) * dtype.itemsize, None)
        return Slot(name, shape, layer.role, options, layer.fused)

    def _formats(self, types: Mapping[str, str]) -> dict[str, IntegerBlocks]:
        """The format of each slot that is quantized."""
        check_types(self.slots, types)
        chosen = {name: slot.options[types[name]].format for name, slot in self.slots.items()}
        return {name: scheme for name, scheme in chosen.items() if isinstance(scheme, IntegerBlocks)}

    def _tensors(self, shards: Shards, formats: Mapping[str, IntegerBlocks]) -> list[Pending]:
        source = self._source
        tensors = []
        for name, shape in source.shapes.items():
            dtype = source.dtypes[name]
            if name in formats:
                tensors += self._quantized(shards, name, formats[name])
            elif name not in self._survey.repeated:
                tensors.append(Pending(name, tuple(shape), dtype, partial(float_tensor, source, shards, name, dtype)))
        return tensors

    def _quantized(self, shards: Shards, name: str, scheme: IntegerBlocks) -> list[Pending]:
        """The tensors that stand for one matrix."""
        rows, columns = shape = self.slots[name].shape
        dtype = self._source.dtypes[name]
        groups = columns // (scheme.block_size or columns)
        scale = Pending(f"{name}_scale", (rows, groups), dtype, lambda: shards.get(name, "scale").astype(dtype))
        if self._rounds_inputs and self.slots[name].role is not MatrixRole.EXPERT:
            return [scale, Pending(name, shape, np.dtype("i1"), lambda: signed_codes(shards.get(name, "packed"), 8))]
        words = columns * scheme.bits // _WORD_BITS
        return [
            scale,
            Pending(f"{name}_packed", (rows, words), np.dtype("<i4"), lambda: shards.get(name, "packed").view("<i4")),
            Pending(f"{name}_shape", (2,), np.dtype("<i8"), lambda: np.array(shape, "<i8")),
        ]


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
