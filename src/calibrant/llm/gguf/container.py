"""Lays a checkpoint out as a GGUF file, and writes it."""

import math
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import cached_property
from pathlib import Path

import gguf
import numpy as np

from calibrant.core.numerics.blocks import BlockMatrix
from calibrant.core.numerics.gguf_types import GGUF_TYPES
from calibrant.errors import printable
from calibrant.llm.container import ALL_ROWS, FloatCheckpoint, MatrixRole, Slot, StorageType
from calibrant.llm.gguf.checking import ROPE_DIVISORS, differences
from calibrant.llm.gguf.families import EMBEDDING, HEAD, GgufTensor, entries_of, family_of
from calibrant.llm.gguf.hyperparameters import hyperparameters_of
from calibrant.llm.gguf.reading import WrittenGguf, file_order
from calibrant.llm.gguf.vocabulary import vocabulary_keys
from calibrant.llm.shards import Shards
from calibrant.llm.tensors import are_tied, check_types, float_tensor, pack_slot
from calibrant.support.files import atomic_write, refuse_overwrite
from calibrant.support.progress import track

_VECTOR_TYPE = "f32"  # of norms and biases
_FLOAT_TYPES = {"f16": np.float16, _VECTOR_TYPE: np.float32}


class GgufContainer:
    """A GGUF file for one checkpoint. See `Container`.

    Args:
        source: The checkpoint. One that llama.cpp would not compute as transformers does is refused.
    """

    float_type = "f16"
    loader = None

    def __init__(self, source: FloatCheckpoint) -> None:
        self._source = source
        self._family = family_of(source.config)
        self._hyperparameters = hyperparameters_of(source.config, self._family)
        self.tied = are_tied(source, EMBEDDING, HEAD)
        self._entries = entries_of(source, self._family, self.tied)
        self._vocabulary = vocabulary_keys(source)
        self.slots = {entry.name: self._slot(entry, entry.role) for entry in self._entries if entry.role}
        self.left_in_float: dict[str, str] = {}  # a matrix that no block divides is a slot that has only f16

    def size(self, types: Mapping[str, str]) -> int:
        check_types(self.slots, types)
        sizes = [_tensor_size(shape, type_name) for shape, type_name in self._directory(types).values()]
        return sum(map(_aligned, [self._header_size, *sizes]))

    def store(self, shards: Shards, name: str, matrices: Iterable[BlockMatrix]) -> None:
        shards.put(name, *pack_slot(self.slots[name], matrices, with_scales=False))

    def restore(self, shards: Shards, name: str, rows: slice = ALL_ROWS) -> np.ndarray:
        return gguf.dequantize(shards.get(name, "packed", rows), _ggml_type(shards.stored_type(name)))

    def finish(self, shards: Shards, types: Mapping[str, str], path: Path, evidence: str = "") -> None:
        check_types(self.slots, types)
        refuse_overwrite(path, self._source.folder.files)
        with atomic_write(path) as temporary, closing(self._start(temporary, types)) as writer:
            for entry in track(self._entries, "Writing", len(self._entries)):
                tensor = self._tensor(shards, entry.name, types.get(entry.name, _VECTOR_TYPE))
                if entry.interleaved_heads:
                    tensor = tensor[file_order(entry)]
                writer.write_tensor_data(tensor)
            if self._hyperparameters.rope_divisors is not None:
                writer.write_tensor_data(self._hyperparameters.rope_divisors)

    def open(self, path: Path) -> WrittenGguf:
        architecture = self._family.architecture
        keys = {**self._hyperparameters.keys, **self._vocabulary}
        divisors = self._hyperparameters.rope_divisors
        return WrittenGguf(path, self._entries, lambda reader: differences(reader, architecture, keys, divisors))

    def _slot(self, entry: GgufTensor, role: MatrixRole) -> Slot:
        options = {self.float_type: StorageType(_tensor_size(entry.shape, self.float_type), None)}
        for name, block_format in GGUF_TYPES.items():
            if name != self.float_type and block_format.fits(entry.shape[1]):
                options[name] = StorageType(_tensor_size(entry.shape, name), block_format)
        by_size = dict(sorted(options.items(), key=lambda item: item[1].size))
        return Slot(entry.name, entry.shape, role, by_size, fused=entry.name)

    def _tensor(self, shards: Shards, name: str, type_name: str) -> np.ndarray:
        if type_name in _FLOAT_TYPES:
            return float_tensor(self._source, shards, name, _FLOAT_TYPES[type_name])
        shards.require(name, type_name)
        return shards.get(name, "packed")

    def _directory(self, types: Mapping[str, str]) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and type of each tensor, in the file's order and by its names."""
        directory = {entry.file_name: (entry.shape, types.get(entry.name, _VECTOR_TYPE)) for entry in self._entries}
        if self._hyperparameters.rope_divisors is not None:
            directory[ROPE_DIVISORS] = (self._hyperparameters.rope_divisors.shape, _VECTOR_TYPE)
        return directory

    def _start(self, path: Path, types: Mapping[str, str]) -> gguf.GGUFWriter:
        """Write all that comes before the tensors' values."""
        folder = self._source.folder
        writer = gguf.GGUFWriter(path, self._family.architecture)
        writer.add_name(printable(folder.public_name))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_file_type(self._label(types))
        for key, value in {**self._hyperparameters.keys, **self._vocabulary}.items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for name, (shape, type_name) in self._directory(types).items():
            size = _tensor_size(shape, type_name)
            writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=_ggml_type(type_name))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        return writer

    @cached_property
    def _header_size(self) -> int:
        """The same for any types, since each takes a number of fixed width."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "header.gguf"
            self._start(path, dict.fromkeys(self.slots, self.float_type)).close()
            return path.stat().st_size

    def _label(self, types: Mapping[str, str]) -> gguf.LlamaFileType:
        """What tools show as the file's type: that of most of the blocks' weights."""
        weights: Counter[str] = Counter()
        for name, slot in self.slots.items():
            if slot.role is MatrixRole.LINEAR:
                weights[types[name]] += math.prod(slot.shape)
        label = f"MOSTLY_{weights.most_common(1)[0][0].upper()}"
        return gguf.LlamaFileType[label if label in gguf.LlamaFileType.__members__ else f"{label}_M"]


def _ggml_type(name: str) -> gguf.GGMLQuantizationType:
    return gguf.GGMLQuantizationType[name.upper()]


def _tensor_size(shape: tuple[int, ...], type_name: str) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(shape, _ggml_type(type_name)))


def _aligned(size: int) -> int:
    return gguf.GGUFWriter.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT)
