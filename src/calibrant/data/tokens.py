"""Turns texts into a model's token inputs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from calibrant.data.decoder import cache_names
from calibrant.data.item import Item
from calibrant.data.options import Data
from calibrant.data.sample import Sample
from calibrant.data.spec import InputSpec
from calibrant.data.tokenizer import Tokenizer
from calibrant.errors import CalibrantError

_TEXTS_PER_BATCH = 8  # more mean fewer model calls, but more padding
_MAX_LENGTH = 512  # as many positions as BERT has

# As transformers, the original BERT and TensorFlow Hub name them. Converters add prefixes and endings such as ":0".
_IDS = re.compile(r"input_ids|input_word_ids")
_MASK = re.compile(r"attention_mask|attn_mask|input_mask|^masks?$")
_TYPES = re.compile(r"token_type|segment_ids|type_ids")


@dataclass(frozen=True)
class TokenInputs:
    """Which of a model's inputs take what a tokenizer gives."""

    ids: InputSpec
    mask: InputSpec | None
    types: InputSpec | None
    has_cache: bool

    @classmethod
    def of(cls, specs: Sequence[InputSpec], data: Data) -> TokenInputs:
        mask = _named(specs, _MASK)
        types = _named(specs, _TYPES)
        integers = [spec for spec in specs if spec.dtype.kind in "iu" and spec not in (mask, types)]
        ids = _named(specs, _IDS) or next(iter(integers), None)
        if ids is None:
            raise CalibrantError(f"{data} is text, but the model has no integer input for tokens. Give arrays instead.")
        return cls(ids, mask, types, has_cache=bool(cache_names(specs)))


@dataclass(frozen=True)
class _Encoded:
    sample: Sample
    ids: list[int]
    types: Sequence[int] = ()  # all zero, except in a pair


def tokenized(samples: Iterable[Sample], data: Data, inputs: TokenInputs) -> Iterator[Item]:
    """Padded batches of texts. A decoder, or a model with no mask, gets the texts joined and cut into windows."""
    tokenizer = Tokenizer(data.tokenizer)
    length = inputs.ids.fixed(1) or data.max_length or min(tokenizer.max_length or _MAX_LENGTH, _MAX_LENGTH)
    batch_size = inputs.ids.fixed(0) or data.batch_size
    if inputs.mask is None or inputs.has_cache:
        if data.labels is not None:
            raise CalibrantError(
                "This model has a cache or no attention mask, so texts are joined into windows, which have no labels. "
                "Leave out --labels, or give arrays of tokens."
            )
        rows = _windows(samples, tokenizer, length, inputs.ids.fixed(1) is not None, str(data))
        unit = "windows"
        batch_size = batch_size or 1
    else:
        tokenizer.truncate_to(length)
        rows = (_encoded(sample, tokenizer) for sample in samples)
        unit = "texts"
        batch_size = batch_size or _TEXTS_PER_BATCH

    done = 0
    while batch := list(islice(rows, batch_size)):
        origin = f"{data}, {unit} {done + 1}-{done + len(batch)}"
        yield Item(origin, _arrays(batch, inputs, tokenizer.pad_id), [row.sample for row in batch], is_labelled=True)
        done += len(batch)


def _named(specs: Sequence[InputSpec], pattern: re.Pattern[str]) -> InputSpec | None:
    """The input whose name is one of the pattern's, or else the first that contains one."""
    exact = [spec for spec in specs if pattern.fullmatch(spec.name)]
    containing = [spec for spec in specs if pattern.search(spec.name.lower())]
    return next(iter(exact or containing), None)


def _encoded(sample: Sample, tokenizer: Tokenizer) -> _Encoded:
    encoding = tokenizer.encode(sample.text or "", sample.second_text)
    if sample.second_text is None:
        return _Encoded(sample, encoding.ids)
    return _Encoded(sample, encoding.ids, encoding.type_ids)


def _windows(
    samples: Iterable[Sample], tokenizer: Tokenizer, length: int, is_fixed: bool, origin: str
) -> Iterator[_Encoded]:
    """Full windows only, unless all the texts together are shorter than one."""

    def window(number: int, ids: list[int]) -> _Encoded:
        return _Encoded(Sample(f"{origin}, window {number}", text=tokenizer.decode(ids)), ids)

    tokens: list[int] = []
    count = 0
    for sample in samples:
        for text in filter(None, (sample.text, sample.second_text)):
            tokens += tokenizer.encode(text + "\n").ids
        while len(tokens) >= length:
            count += 1
            yield window(count, tokens[:length])
            del tokens[:length]
    if count == 0 and len(tokens) > 1:
        yield window(1, list(islice(cycle(tokens), length)) if is_fixed else tokens)


def _arrays(batch: Sequence[_Encoded], inputs: TokenInputs, pad_id: int) -> dict[str, np.ndarray]:
    width = inputs.ids.fixed(1) or max(len(row.ids) for row in batch)
    ids = np.full((len(batch), width), pad_id, np.int64)
    mask = np.zeros_like(ids)
    types = np.zeros_like(ids)
    for index, row in enumerate(batch):
        ids[index, : len(row.ids)] = row.ids
        mask[index, : len(row.ids)] = 1
        types[index, : len(row.types)] = row.types
    filled = ((inputs.ids, ids), (inputs.mask, mask), (inputs.types, types))
    return {spec.name: array for spec, array in filled if spec is not None}
