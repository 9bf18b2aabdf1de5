"""Turns texts into a model's token inputs."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from calibrant.data.decoder import is_derived
from calibrant.data.hub import companion_file
from calibrant.data.item import Item
from calibrant.data.options import Data
from calibrant.data.spec import InputSpec
from calibrant.errors import CalibrantError, import_extra
from calibrant.files import read_text

_BATCH_SIZE = 8
_MAX_LENGTH = 512
_MAX_TOKENIZER_BYTES = 256 << 20


def tokenized(texts: Iterable[str], data: Data, specs: Sequence[InputSpec]) -> Iterator[Item]:
    """Padded batches of texts. A decoder, or a model with no mask, gets the texts joined and cut into windows."""
    by_name = {spec.name: spec for spec in specs}
    ids = by_name.get("input_ids") or next((spec for spec in specs if spec.dtype.kind in "iu"), None)
    if ids is None:
        raise CalibrantError(f"{data} is text, but the model has no integer input for tokens. Give arrays instead.")
    tokenizer = _load(data.tokenizer)
    length = ids.fixed(1) or data.max_length or min((tokenizer.truncation or {}).get("max_length", 1e9), _MAX_LENGTH)
    padding = (tokenizer.padding or {}).get("pad_id") or tokenizer.token_to_id("<pad>") or 0
    tokenizer.no_padding()
    texts = (text for text in texts if text.strip())
    if "attention_mask" not in by_name or any(is_derived(spec) and spec.name != "position_ids" for spec in specs):
        tokenizer.no_truncation()
        rows, unit, size = _windows(texts, tokenizer, length, ids.fixed(1) is not None), "window", 1
    else:
        tokenizer.enable_truncation(length)
        rows, unit, size = (tokenizer.encode(text).ids for text in texts), "text", _BATCH_SIZE
    size, done = ids.fixed(0) or data.batch_size or size, 0
    while part := list(islice(rows, size)):
        if unit == "window" and len(part[-1]) < len(part[0]):
            part.pop()
        width = ids.fixed(1) or max(map(len, part))
        tokens = np.array([row + [padding] * (width - len(row)) for row in part], np.int64)
        mask = np.arange(width) < np.array([len(row) for row in part])[:, None]
        arrays = {"attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(tokens), ids.name: tokens}
        yield Item(f"{data}, {unit}s {done + 1}-{done + len(part)}", arrays)
        done += len(part)


def _windows(texts: Iterable[str], tokenizer: Any, length: int, fixed: bool) -> Iterator[list[int]]:
    tokens: list[int] = []
    full = 0
    for text in texts:
        tokens += tokenizer.encode(text + "\n").ids
        while len(tokens) >= length:
            yield tokens[:length]
            tokens, full = tokens[length:], full + 1
    if len(tokens) > 1 and not full:
        yield (tokens * length)[:length] if fixed else tokens


def _load(given: Any) -> Any:
    """A tokenizer of our own, whose padding and truncation we may change."""
    tokenizers = import_extra("tokenizers", "text")
    if not hasattr(tokenizers.Tokenizer, "encode_batch"):
        raise CalibrantError("This needs a version of tokenizers below 1.0. Run: pip install 'tokenizers<1'")
    if isinstance(given, str | os.PathLike):
        definition = read_text(companion_file(given, "tokenizer.json"), _MAX_TOKENIZER_BYTES)
    elif hasattr(backend := getattr(given, "backend_tokenizer", given), "to_str"):
        definition = backend.to_str()
    else:
        raise CalibrantError(f"{type(given).__name__} is not a fast tokenizer. Give the path of a tokenizer.json.")
    try:
        return tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise CalibrantError(f"{given} is not a tokenizer.json ({error}). Check the path.") from error
