"""Holds a GGUF file's keys against its checkpoint's.

A simulation runs the file's weights with the checkpoint's config and tokenizer, while llama.cpp takes both from the
keys. And in llama.cpp itself, some keys show their effect only on longer texts than are measured.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import gguf
import numpy as np

from calibrant.data.tokenizer import Tokenizer, holds_tokenizer
from calibrant.llm.container import FloatCheckpoint
from calibrant.llm.gguf.header import Header

ROPE_DIVISORS = "rope_freqs.weight"

_TOKENIZER = "tokenizer.ggml."
_WITHOUT_EFFECT = ("context_length", "vocab_size", "rope.scaling.finetuned")
# What llama.cpp assumes for a key that a file lacks. Those that follow from other keys are in `_assumed`.
_DEFAULTS = {
    "rope.freq_base": 10_000.0,
    "rope.scaling.type": "none",
    "rope.scaling.factor": 1.0,
    "attention.causal": True,
    "pooling_type": 0,
}


def differences(
    header: Header, architecture: str, keys: Mapping[str, Any], rope_divisors: np.ndarray | None
) -> Iterator[str]:
    """A clause on each thing that llama.cpp would compute otherwise.

    Args:
        header: The file's.
        architecture: llama.cpp's name for the checkpoint's.
        keys: Those that Calibrant writes for the checkpoint.
        rope_divisors: The tensor that it writes beside them, if any.
    """
    found = header.value("general.architecture")
    if found != architecture:
        yield f"its architecture is {found!r}, and the checkpoint's {architecture!r}"
        return
    prefix = f"{architecture}."
    wanted = {key.removeprefix(prefix): value for key, value in keys.items() if key.startswith(prefix)}
    given = {key.removeprefix(prefix): header.value(key) for key in header.keys if key.startswith(prefix)}
    wanted = _assumed(wanted) | wanted
    given = _assumed(wanted) | given
    for key in sorted((wanted.keys() | given.keys()).difference(_WITHOUT_EFFECT)):
        if not _is_same(given.get(key), wanted.get(key)):
            yield f"its {prefix}{key} is {given.get(key, 'missing')}, and the checkpoint's {wanted.get(key, 'unset')}"

    divisors = (
        header.tensors[ROPE_DIVISORS].read().view(np.float32)[0] if ROPE_DIVISORS in header.tensors else np.ones(1)
    )
    wanted_divisors = np.ones(1) if rope_divisors is None else rope_divisors
    if divisors.shape != wanted_divisors.shape or not np.allclose(divisors, wanted_divisors, rtol=1e-4):
        yield f"its {ROPE_DIVISORS} does not scale the rotary frequencies as the checkpoint does"
    yield from _tokenizer_differences(header, keys)


def stale_keys(header: Header, source: FloatCheckpoint) -> Iterator[str]:
    """The same for a file of any family, as far as all share their keys. It may predate a fix of a config."""
    config = source.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    key = f"{header.value('general.architecture')}.rope.freq_base"
    is_plain = rope.get("rope_theta") and rope.get("rope_type") != "dynamic"  # for which the converter works out a base
    if is_plain and key in header.keys and not _is_same(header.value(key), float(rope["rope_theta"])):
        yield f"its {key} is {header.value(key)}, and the checkpoint's {rope['rope_theta']}"
    if not holds_tokenizer(source.folder.path):
        return
    tokenizer = Tokenizer(source.folder.path)
    if "default" in tokenizer.config.templates and "tokenizer.chat_template" not in header.keys:
        yield "it lacks the checkpoint's chat template"
    end = tokenizer.bare_ids(tokenizer.config.special_tokens.get("eos_token", ""))
    generation = source.folder.read_config("generation_config.json").get("eos_token_id")
    wanted = {*end, *np.ravel(generation if generation is not None else []).tolist()}
    given = {header.value(f"{_TOKENIZER}{kind}_token_id") for kind in ("eos", "eot", "eom")} - {None}
    if len(end) == 1 and given and given.isdisjoint(wanted):
        yield f"it ends a text with the token {min(given)}, and the checkpoint with {end[0]}"


def _assumed(keys: Mapping[str, Any]) -> dict[str, Any]:
    heads = keys["attention.head_count"]
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return _DEFAULTS | {"attention.head_count_kv": heads} | dict.fromkeys(sizes, keys["embedding_length"] // heads)


def _tokenizer_differences(header: Header, keys: Mapping[str, Any]) -> Iterator[str]:
    """Converters name unused and added tokens in their own ways, so only the ordinary ones are compared."""
    tokens = header.value(_TOKENIZER + "tokens") or []
    wanted = zip(keys[_TOKENIZER + "tokens"], keys[_TOKENIZER + "token_type"], strict=True)
    ordinary = [(index, text) for index, (text, kind) in enumerate(wanted) if kind == gguf.TokenType.NORMAL]
    if any(tokens[index : index + 1] != [text] for index, text in ordinary):
        yield "its tokens are not the checkpoint's"
    names = ["model", "merges", "add_bos_token", "add_space_prefix"]
    names += ["bos_token_id"] * keys[_TOKENIZER + "add_bos_token"] + ["pre"] * (_TOKENIZER + "merges" in keys)
    for key in (_TOKENIZER + name for name in names):
        if key in keys and key in header.keys and header.value(key) != keys[key]:
            yield f"its {key} is not the checkpoint's"


def _is_same(given: Any, wanted: Any) -> bool:
    if isinstance(given, float) and isinstance(wanted, float):
        return math.isclose(given, wanted, rel_tol=1e-6)  # the file has float32
    return bool(given == wanted)
