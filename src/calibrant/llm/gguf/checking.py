"""Holds a GGUF file's keys against its checkpoint's.

Verification runs the file's weights with the checkpoint's config and tokenizer, while llama.cpp takes both from the
keys. So the figures hold for llama.cpp only where the two agree.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import gguf
import numpy as np

ROPE_DIVISORS = "rope_freqs.weight"

_TOKENIZER = "tokenizer.ggml."
_WITHOUT_EFFECT = ("context_length", "vocab_size", "pooling_type", "rope.scaling.finetuned")
# What llama.cpp assumes for a key that a file lacks. Those that follow from other keys are in `_assumed`.
_DEFAULTS = {
    "rope.freq_base": 10_000.0,
    "rope.scaling.type": "none",
    "rope.scaling.factor": 1.0,
    "attention.causal": True,
}


def differences(
    reader: gguf.GGUFReader, architecture: str, keys: Mapping[str, Any], rope_divisors: np.ndarray | None
) -> Iterator[str]:
    """A clause on each thing that llama.cpp would compute otherwise.

    Args:
        reader: The file.
        architecture: llama.cpp's name for the checkpoint's.
        keys: Those that Calibrant writes for the checkpoint.
        rope_divisors: The tensor that it writes beside them, if any.
    """
    found = _value(reader, "general.architecture")
    if found != architecture:
        yield f"its architecture is {found!r}, and the checkpoint's {architecture!r}"
        return
    prefix = f"{architecture}."
    wanted = {key.removeprefix(prefix): value for key, value in keys.items() if key.startswith(prefix)}
    given = {key.removeprefix(prefix): _value(reader, key) for key in reader.fields if key.startswith(prefix)}
    wanted = _assumed(wanted) | wanted
    given = _assumed(wanted) | given
    for key in sorted((wanted.keys() | given.keys()).difference(_WITHOUT_EFFECT)):
        if not _is_same(given.get(key), wanted.get(key)):
            yield f"its {prefix}{key} is {given.get(key, 'missing')}, and the checkpoint's {wanted.get(key, 'unset')}"

    divisors = next((tensor.data for tensor in reader.tensors if tensor.name == ROPE_DIVISORS), np.ones(1))
    wanted_divisors = np.ones(1) if rope_divisors is None else rope_divisors
    if divisors.shape != wanted_divisors.shape or not np.allclose(divisors, wanted_divisors, rtol=1e-4):
        yield f"its {ROPE_DIVISORS} does not scale the rotary frequencies as the checkpoint does"
    yield from _tokenizer_differences(reader, keys)


def _assumed(keys: Mapping[str, Any]) -> dict[str, Any]:
    heads = keys["attention.head_count"]
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return _DEFAULTS | {"attention.head_count_kv": heads} | dict.fromkeys(sizes, keys["embedding_length"] // heads)


def _tokenizer_differences(reader: gguf.GGUFReader, keys: Mapping[str, Any]) -> Iterator[str]:
    """Converters name unused and added tokens in their own ways, so only the ordinary ones are compared."""
    tokens = _value(reader, _TOKENIZER + "tokens") or []
    wanted = zip(keys[_TOKENIZER + "tokens"], keys[_TOKENIZER + "token_type"], strict=True)
    ordinary = [(index, text) for index, (text, kind) in enumerate(wanted) if kind == gguf.TokenType.NORMAL]
    if any(tokens[index : index + 1] != [text] for index, text in ordinary):
        yield "its tokens are not the checkpoint's"
    names = ["model", "merges", "add_bos_token", "add_space_prefix"]
    names += ["bos_token_id"] * keys[_TOKENIZER + "add_bos_token"] + ["pre"] * (_TOKENIZER + "merges" in keys)
    for key in (_TOKENIZER + name for name in names):
        if key in keys and key in reader.fields and _value(reader, key) != keys[key]:
            yield f"its {key} is not the checkpoint's"


def _value(reader: gguf.GGUFReader, key: str) -> Any:
    field = reader.get_field(key)
    try:
        return field.contents() if field else None
    except UnicodeDecodeError:
        return None


def _is_same(given: Any, wanted: Any) -> bool:
    if isinstance(given, float) and isinstance(wanted, float):
        return math.isclose(given, wanted, rel_tol=1e-6)  # the file has float32
    return bool(given == wanted)
