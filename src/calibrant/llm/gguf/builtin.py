"""The layout of the four families that need no template."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from calibrant.errors import printable
from calibrant.hub import ModelFolder
from calibrant.llm.container import FloatCheckpoint
from calibrant.llm.gguf.checking import ROPE_DIVISORS, differences
from calibrant.llm.gguf.families import GgufTensor, entries_of, family_of
from calibrant.llm.gguf.header import Header, encoded
from calibrant.llm.gguf.hyperparameters import hyperparameters_of
from calibrant.llm.gguf.layout import FileTensor, FloatRows, GgufLayout, Matrix, Part
from calibrant.llm.gguf.vocabulary import vocabulary_keys

# llama.cpp gives a model with one of these in its name the special tokens of that family, and fails if it lacks them.
_TELLING_NAMES = re.compile(r"(phi)-?(3)|(modern)-(bert)", re.IGNORECASE)


def builtin_layout(source: FloatCheckpoint) -> GgufLayout:
    """A checkpoint that llama.cpp would not compute as transformers does is refused."""
    family = family_of(source.config)
    hyperparameters = hyperparameters_of(source, family)
    entries = entries_of(source, family)
    values = {**hyperparameters.keys, **vocabulary_keys(source)}
    general = {"general.architecture": family.architecture, "general.name": name_in_file(source.folder)}

    tensors = [FileTensor(entry.file_name, entry.shape, [_part(entry)]) for entry in entries]
    divisors = hyperparameters.rope_divisors
    if divisors is not None:
        tensors.append(FileTensor(ROPE_DIVISORS, divisors.shape, fixed=lambda: divisors))

    def all_differences(header: Header) -> Iterator[str]:
        yield from differences(header, family.architecture, values, divisors)
        for name in sorted(header.tensors.keys() - {tensor.name for tensor in tensors} - {ROPE_DIVISORS}):
            yield f"the checkpoint has no tensor like its {name}"

    return GgufLayout(
        keys={key: encoded(value) for key, value in (general | values).items()},
        tensors=tensors,
        matrices={
            each.name: Matrix(each.shape, each.role, _rows_of(source, each.name)) for each in entries if each.role
        },
        differences=all_differences,
    )


def name_in_file(folder: ModelFolder) -> str:
    """The model's public name, spelled so that llama.cpp does not take it for another family."""
    name = printable(folder.public_name)
    if folder.config.get("model_type") == "phi3":
        return name
    return _TELLING_NAMES.sub(lambda found: " ".join(filter(None, found.groups())), name)


def _rows_of(source: FloatCheckpoint, name: str) -> FloatRows:
    return lambda rows: source.read(name, rows)


def _part(entry: GgufTensor) -> Part:
    """Within a head that llama.cpp rotates in pairs of neighbours, the rows of its two halves take turns."""
    places = np.arange(entry.shape[0])
    if not entry.interleaved_heads:
        return Part(entry.name, places, places)
    return Part(entry.name, places.reshape(entry.interleaved_heads, 2, -1).swapaxes(1, 2).ravel(), places)
