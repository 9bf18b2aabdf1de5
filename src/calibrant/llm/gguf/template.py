"""The layout that a template gives: a float GGUF file of the same model, from llama.cpp's own converter.

Its keys and small tensors are copied. Its matrices only show where the checkpoint's go, unless they have no match.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from transformers.core_model_loading import dot_natural_key

from calibrant.core.stats import as_float32
from calibrant.errors import CalibrantError, some_names
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.checkpoint.roles import TensorUse, uses_of
from calibrant.llm.container import MatrixRole
from calibrant.llm.gguf.checking import stale_keys
from calibrant.llm.gguf.header import Header, StoredGgufTensor, read_header
from calibrant.llm.gguf.layout import FileTensor, FloatRows, GgufLayout, Matrix, whole
from calibrant.llm.gguf.matching import Matches, Patterns, match
from calibrant.llm.gguf.origin import Values, foreign_tensors

_FLOAT_TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
_INTEGER_TYPES = ("i8", "i16", "i32", "i64")
_MAKE_ANOTHER = (
    "Convert this very checkpoint, or let Calibrant run the converter: set LLAMA_CPP to a checkout of llama.cpp, and "
    "leave out --template."
)
_EMBEDDING = "token_embd.weight"
# The weights that llama.cpp's own quantizer leaves alone: its kernels read them as floats, or they are tiny and decide
# much, as routers do.
_ALWAYS_FLOAT = re.compile(
    r"_norm\.weight|ffn_gate_inp|altup|laurel|per_layer_model_proj|position_embd|token_types|conv1d|shortconv\.conv"
    r"|indexer\.[qk]_proj|attn_rel_b|time_mix_(first|[wvag][0-2]|decay_w[12]|lerp_fused)\."
)


def template_layout(source: CheckpointFiles, path: Path, is_own: bool = False) -> GgufLayout:
    """One of other weights is refused. `is_own` says that it was just made from this checkpoint."""
    header = read_header(path)
    _check_is_float_model(header, path)
    if not is_own and (stale := next(stale_keys(header, source), None)):
        raise CalibrantError(
            f"{path} was made from other configs than those of {source.name}: {stale}. {_MAKE_ANOTHER}"
        )
    has_16_bits = {each.info.type for each in header.tensors.values()} & {"f16", "bf16"}
    pair = _Pair(source, header, uses_of(source), _FLOAT_TYPES[min(has_16_bits, default="bf16")])
    quantizable = [name for name, each in header.tensors.items() if _is_quantizable(each, bool(has_16_bits))]
    in_order = sorted(quantizable, key=lambda name: (name != _EMBEDDING, dot_natural_key(name)))
    matches = match({name: pair.in_template(name).patterns for name in in_order}, pair.checkpoint_matrices())
    unmatched = [name for name in quantizable if name not in matches.parts]
    if not is_own and (foreign := pair.foreign_tensors(matches, unmatched)):
        raise CalibrantError(
            f"{path} holds other weights than {source.name}: no tensor there has the values of "
            f"{some_names(foreign, 2)}. {_MAKE_ANOTHER}"
        )

    parts = {**matches.parts, **{name: [whole(name, pair.in_template(name).patterns.row_count)] for name in unmatched}}
    matrices = {part.name: pair.matrix(part.name, matches) for name in quantizable for part in parts[name]}
    tensors = [
        FileTensor(name, each.info.shape, parts[name])
        if name in parts
        else FileTensor(name, each.info.shape, fixed=each.read, type=each.info.type)
        for name, each in header.tensors.items()
    ]
    left_in_float = {
        name: "llama.cpp keeps it in float"
        for name, use in pair.uses.items()
        if use.is_loaded and use.role is MatrixRole.LINEAR and name.endswith(".weight") and name not in matrices
    }
    return GgufLayout(header.keys, tensors, matrices, left_in_float)


def _check_is_float_model(header: Header, path: Path) -> None:
    for name, tensor in header.tensors.items():
        if tensor.info.type not in (*_FLOAT_TYPES, *_INTEGER_TYPES):
            raise CalibrantError(
                f"{path} is quantized already: its {name} is {tensor.info.type}. Give a template in F32, F16 or BF16."
            )
    if _EMBEDDING not in header.tensors:
        raise CalibrantError(
            f"{path} holds no language model. Give the model's own float file, and not a projector or an adapter."
        )


def _is_quantizable(tensor: StoredGgufTensor, has_16_bits: bool) -> bool:
    """Where the converter wrote matrices in 16 bits, it has kept in 32 those that must stay so."""
    name, shape, type_name = tensor.info
    is_matrix = name.endswith(".weight") and len(shape) > 1 and min(shape[-2:]) > 1
    return is_matrix and type_name in (("f16", "bf16") if has_16_bits else ("f32",)) and not _ALWAYS_FLOAT.search(name)


@dataclass(frozen=True)
class _Pair:
    """A checkpoint and its template, whose tensors are compared in the template's float type."""

    source: CheckpointFiles
    header: Header
    uses: Mapping[str, TensorUse]
    float_type: type

    def in_template(self, name: str) -> Values:
        return self._values(self.header.tensors[name].info.shape, self._template_rows(name))

    def in_checkpoint(self, name: str) -> Values:
        shape = self.source.shapes[name]
        return self._values(shape[::-1] if self.uses[name].is_transposed else shape, self._checkpoint_rows(name))

    def checkpoint_matrices(self) -> dict[str, Patterns]:
        """Of equal ones, the embedding comes first, and then those that the model loads."""

        def rank(name: str) -> tuple[bool, bool, object]:
            return (
                self.uses[name].role is not MatrixRole.EMBEDDING,
                not self.uses[name].is_loaded,
                dot_natural_key(name),
            )

        names = sorted((name for name, use in self.uses.items() if use.role), key=rank)
        return {name: self.in_checkpoint(name).patterns for name in names}

    def matrix(self, name: str, matches: Matches) -> Matrix:
        """One of the checkpoint's, or else one of the template's that has no match."""
        if name not in self.uses:
            patterns = self.in_template(name).patterns
            role = MatrixRole.EMBEDDING if name == _EMBEDDING else MatrixRole.LINEAR
            return Matrix((patterns.row_count, patterns.shape[-1]), role, self._template_rows(name))
        use = self.uses[name]
        assert use.role
        shape = self.in_checkpoint(name).patterns.shape
        return Matrix(shape, use.role, self._checkpoint_rows(name), use.is_transposed, matches.column_orders.get(name))

    def foreign_tensors(self, matches: Matches, unmatched: list[str]) -> list[str]:
        found_rows: dict[str, int] = {}
        for part in (part for parts in matches.parts.values() for part in parts):
            found_rows[part.name] = found_rows.get(part.name, 0) + len(part.rows)
        in_checkpoint = {name: self.in_checkpoint(name) for name in self.uses}
        return foreign_tensors(
            {name: self.in_template(name) for name in self._float_tensors() if name not in matches.parts},
            unmatched,
            {name: each for name, each in in_checkpoint.items() if found_rows.get(name, 0) < each.patterns.row_count},
        )

    def _float_tensors(self) -> Iterator[str]:
        return (name for name, tensor in self.header.tensors.items() if tensor.info.type in _FLOAT_TYPES)

    def _template_rows(self, name: str) -> FloatRows:
        tensor = self.header.tensors[name]
        return lambda rows: tensor.read()[rows].view(_FLOAT_TYPES[tensor.info.type])

    def _checkpoint_rows(self, name: str) -> FloatRows:
        def read(rows: slice) -> np.ndarray:
            values = np.atleast_2d(self.source.read(name))
            return (values.T if self.uses[name].is_transposed else values.reshape(-1, values.shape[-1]))[rows]

        return read

    def _values(self, shape: tuple[int, ...], read: FloatRows) -> Values:
        def patterns(rows: slice) -> np.ndarray:
            values = read(rows)
            with np.errstate(over="ignore"):
                return (values if values.dtype == self.float_type else as_float32(values).astype(self.float_type)).view(
                    np.uint16
                )

        return Values(Patterns(shape or (1,), patterns), lambda rows: as_float32(read(rows)))
