"""Writes a checkpoint's GGUF file, by its layout."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

import gguf
import numpy as np

from calibrant.core.numerics.blocks import BlockFormat, BlockMatrix
from calibrant.core.numerics.gguf_types import GGUF_TYPES
from calibrant.llm.container import ALL_ROWS, FloatCheckpoint, MatrixRole, Slot, StorageType
from calibrant.llm.gguf.header import TensorInfo, encoded, ggml_type, header_bytes, padding
from calibrant.llm.gguf.kernels import input_rounding
from calibrant.llm.gguf.layout import FileTensor, GgufLayout, Matrix
from calibrant.llm.gguf.reading import WrittenGguf
from calibrant.llm.shards import Shards
from calibrant.llm.tensors import check_types, float_tensor, narrowed, pack_slot, row_chunks
from calibrant.support.files import atomic_write, refuse_overwrite
from calibrant.support.progress import track

_PROJECTOR = (
    "The file holds the language model. For images, give llama.cpp the model's projector too, as --mmproj FILE. "
    "convert_hf_to_gguf.py --mmproj writes that."
)


class GgufContainer:
    """A GGUF file for one checkpoint. See `Container`."""

    float_type = "f16"

    def __init__(self, source: FloatCheckpoint, layout: GgufLayout) -> None:
        self._source = source
        self._layout = layout
        self._matrix_tensors = layout.matrix_tensors()
        self.left_in_float = layout.left_in_float  # a matrix that no block divides is a slot that has only f16
        self.facts = [("images", _PROJECTOR)] if getattr(source.config, "vision_config", None) else []
        fused = _fused_names(self._matrix_tensors)
        written_rows = {name: sum(len(part.rows) for _, part in places) for name, places in layout.places_of().items()}
        self.slots = {
            name: self._slot(name, matrix, written_rows[name], fused[name]) for name, matrix in layout.matrices.items()
        }

    def loader(self, types: Mapping[str, str]) -> None:
        return None

    def size(self, types: Mapping[str, str]) -> int:
        sizes = [tensor.size for tensor in self._directory(types)]
        return self._header_size + sum(size + len(padding(size)) for size in sizes)

    def number_format(self, name: str, type_name: str) -> BlockFormat | None:
        return self.slots[name].options[type_name].format

    def float_rows(self, name: str, rows: slice = ALL_ROWS) -> np.ndarray:
        return self._layout.matrices[name].read(rows)

    def store(self, shards: Shards, name: str, matrices: Iterable[BlockMatrix]) -> None:
        shards.put(name, *pack_slot(self.slots[name], matrices, with_scales=False))

    def restore(self, shards: Shards, name: str, rows: slice = ALL_ROWS) -> np.ndarray:
        values = gguf.dequantize(shards.get(name, "packed", rows), ggml_type(shards.stored_type(name)))
        return self.slots[name].in_own_order(values)

    def finish(self, shards: Shards, types: Mapping[str, str], path: Path, evidence: str = "") -> None:
        directory = self._directory(types)
        refuse_overwrite(path, self._source.folder.files)
        with atomic_write(path) as temporary, temporary.open("wb") as file:
            file.write(self._header(types))
            for tensor, info in track(zip(self._layout.tensors, directory, strict=True), "Writing", len(directory)):
                file.write(self._content(shards, tensor, info).data)
                file.write(padding(info.size))

    def open(self, path: Path) -> WrittenGguf:
        return WrittenGguf(path, self._layout, self._source)

    def _slot(self, name: str, matrix: Matrix, written_rows: int, fused: str) -> Slot:
        columns = matrix.shape[1]
        options = {}
        for type_name, block_format in GGUF_TYPES.items():
            if block_format.fits(columns):
                size = TensorInfo(name, (written_rows, columns), type_name).size
                rounding = input_rounding(type_name)
                options[type_name] = StorageType(size, None if type_name == self.float_type else block_format, rounding)
        by_size = dict(sorted(options.items(), key=lambda item: item[1].size))
        return Slot(name, matrix.shape, matrix.role, by_size, fused, matrix.column_order)

    def _content(self, shards: Shards, tensor: FileTensor, info: TensorInfo) -> np.ndarray:
        if tensor.fixed:
            return tensor.fixed()
        if tensor.parts[0].name not in self.slots:
            (part,) = tensor.parts
            return float_tensor(self._source, shards, part.name, np.float32)[part.rows]
        content = np.zeros((tensor.row_count, info.size // tensor.row_count), np.uint8)
        for part in tensor.parts:
            content[part.places] = self._packed(shards, part.name, info.type)[part.rows]
        return content

    def _packed(self, shards: Shards, name: str, type_name: str) -> np.ndarray:
        if type_name != self.float_type:
            shards.require(name, type_name)
            return shards.get(name, "packed")
        slot = self.slots[name]
        values = np.empty(slot.shape, np.float16)
        for rows in row_chunks(slot.shape):
            values[rows] = slot.in_stored_order(narrowed(name, self.float_rows(name, rows), np.float16))
        return values.view(np.uint8)

    def _directory(self, types: Mapping[str, str]) -> list[TensorInfo]:
        check_types(self.slots, types)
        chosen = {tensor.name: types[tensor.parts[0].name] for tensor in self._matrix_tensors}
        return [TensorInfo(each.name, each.shape, chosen.get(each.name, each.type)) for each in self._layout.tensors]

    def _header(self, types: Mapping[str, str]) -> bytes:
        own = {"general.quantization_version": gguf.GGML_QUANT_VERSION, "general.file_type": int(self._label(types))}
        keys = {**self._layout.keys, **{key: encoded(value) for key, value in own.items()}}
        return header_bytes(keys, self._directory(types))

    @cached_property
    def _header_size(self) -> int:
        """The same for any types, since each takes a number of fixed width."""
        return len(self._header(dict.fromkeys(self.slots, self.float_type)))

    def _label(self, types: Mapping[str, str]) -> gguf.LlamaFileType:
        """What tools show as the file's type: that of most of the decoder layers' weights."""
        weights: Counter[str] = Counter()
        for name, slot in self.slots.items():
            if slot.role in (MatrixRole.LINEAR, MatrixRole.EXPERT):
                weights[types[name]] += math.prod(slot.shape)
        labels = (f"MOSTLY_{weights.most_common(1)[0][0].upper()}{ending}" for ending in ("", "_M", "_MOE"))
        return gguf.LlamaFileType[next(label for label in labels if label in gguf.LlamaFileType.__members__)]


def _fused_names(tensors: Iterable[FileTensor]) -> dict[str, str]:
    """One name for all matrices that meet in the file's tensors, each of which has one type."""
    groups: dict[str, frozenset[str]] = {}
    for tensor in tensors:
        joined = frozenset().union(*(groups.get(part.name, {part.name}) for part in tensor.parts))
        groups |= dict.fromkeys(joined, joined)
    first_of = {group: min(group) for group in set(groups.values())}
    return {name: first_of[group] for name, group in groups.items()}
