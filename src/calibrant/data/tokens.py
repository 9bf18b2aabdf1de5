"""Turns texts into a model's token inputs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from calibrant.data.decoder import cache_names, fixed_past_length
from calibrant.data.drawing import draw
from calibrant.data.item import Item
from calibrant.data.model_config import ModelConfig, read_model_config
from calibrant.data.options import Data, LabelSource, label_source
from calibrant.data.prefixes import Prefixes, taken_apart
from calibrant.data.sample import Sample
from calibrant.data.spec import Feed, InputSpec
from calibrant.data.tokenizer import Tokenizer
from calibrant.data.windows import TokenRow, Windows, in_pieces
from calibrant.errors import CalibrantError

_TEXTS_PER_BATCH = 8  # more mean fewer model calls, but more padding
_MAX_LENGTH = 512  # as many positions as BERT has
_CHARACTERS_OF_A_TOKEN = 8  # twice the usual number, so that a passage is sure to fill a window
_FEWEST_PASSAGES = 256  # a shorter text is tokenized whole, and its windows have no seams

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
    fixed_past: int  # the length of the cache, where the model fixes it
    config: ModelConfig
    embeds: bool  # each text of a pair is run by itself

    @classmethod
    def of(cls, specs: Sequence[InputSpec], data: Data) -> TokenInputs:
        mask = _named(specs, _MASK)
        types = _named(specs, _TYPES)
        integers = [spec for spec in specs if spec.dtype.kind in "iu" and spec not in (mask, types)]
        ids = _named(specs, _IDS) or next(iter(integers), None)
        if ids is None:
            raise CalibrantError(f"{data} is text, but the model has no integer input for tokens. Give arrays instead.")
        has_cache = bool(cache_names(specs))
        config = read_model_config(data.model_folder)
        # Without a config, a prefix for each column shows that the model embeds queries and passages.
        has_two_prefixes = data.model_folder is None and Prefixes.of(data).single is None
        return cls(
            ids, mask, types, has_cache, fixed_past_length(specs), config, config.embeds_texts or has_two_prefixes
        )

    @property
    def takes_pairs(self) -> bool:
        return self.types is not None or self.config.classifies_texts or self.embeds

    @property
    def is_decoder(self) -> bool:
        """A model with no mask is fed like one, since it cannot be given padding."""
        return self.mask is None or self.has_cache or self.config.is_causal


def tokenized(samples: Iterable[Sample], tokenizer: Tokenizer, data: Data, inputs: TokenInputs) -> Iterator[Item]:
    """Padded batches of texts, or a decoder's windows and chats."""
    length = _most_tokens(tokenizer, data, inputs)
    batch_size = inputs.ids.fixed(0) or data.batch_size
    most_batches = data.max_batches if _can_be_thinned(data) else None
    prefixes = Prefixes.of(data)
    if inputs.is_decoder:
        if data.labels is not None:
            raise CalibrantError(
                "This model is a decoder or has no attention mask, so it reads windows of text or chats, which have no "
                "labels. Leave out --labels, or give arrays of tokens."
            )
        batch_size = batch_size or 1
        is_fixed = inputs.ids.fixed(1) is not None
        packs_chats = inputs.mask is None and (is_fixed or batch_size > 1)
        samples = chain.from_iterable(in_pieces(prefixes.put_before(sample)) for sample in samples)
        if most_batches:
            samples = _drawn_passages(samples, most_batches * batch_size, length)
        rows = Windows(tokenizer, length, str(data), packs_chats).rows(samples, is_fixed)
        unit = "windows"
    else:
        tokenizer.truncate_to(length)
        batch_size = batch_size or _TEXTS_PER_BATCH
        samples = (_shortened(sample, tokenizer, length) for sample in samples)
        if most_batches:
            samples = draw(samples, most_batches * batch_size)
        if inputs.embeds:
            samples = _with_pairs_apart(samples, data, batch_size)
        rows = (_encoded(sample, prefixes, tokenizer) for sample in samples)
        unit = "texts"

    pad_id = tokenizer.pad_id if inputs.config.pad_id is None else inputs.config.pad_id
    done = 0
    while batch := list(islice(rows, batch_size)):
        origin = f"{data}, {'chats' if batch[0].sample.is_chat else unit} {done + 1}-{done + len(batch)}"
        yield Item(origin, _arrays(batch, inputs, pad_id), [row.sample for row in batch], is_labelled=True)
        done += len(batch)


def padded_tokens(samples: Sequence[Sample], tokenizer: Tokenizer, data: Data, inputs: TokenInputs) -> Feed:
    """The texts of a model that also sees. One without a mask, as SigLIP, was trained on padding to its full length."""
    length = _most_tokens(tokenizer, data, inputs)
    tokenizer.truncate_to(length)
    prefixes = Prefixes.of(data)
    rows = [_encoded(_shortened(sample, tokenizer, length), prefixes, tokenizer) for sample in samples]
    return _arrays(rows, inputs, tokenizer.named_pad_id, None if inputs.mask else length)


def _with_pairs_apart(samples: Iterable[Sample], data: Data, batch_size: int) -> Iterator[Sample]:
    has_labels_elsewhere = label_source(data) not in (LabelSource.CARRIED, LabelSource.COLUMN)
    for sample in samples:
        if sample.second_text is not None and has_labels_elsewhere:
            raise CalibrantError(
                f"The labels of the pairs in {data} must be one of its columns. Name it with --labels."
            )
        # Where batches part a pair, its query may be held out without its passage, and could not find it.
        yield from taken_apart(sample, gets_a_label=data.labels is None and batch_size % 2 == 0)


def _can_be_thinned(data: Data) -> bool:
    """Whether `max_batches` can be drawn before tokenizing, which spares most of the time that a large corpus takes.

    Labels from elsewhere may go by the place of a text among all.
    """
    has_all_texts = data.is_path or isinstance(data.source, list | tuple)
    return has_all_texts and label_source(data) in (LabelSource.CARRIED, LabelSource.COLUMN)


def _drawn_passages(samples: Iterable[Sample], windows: int, length: int) -> Iterator[Sample]:
    """Runs of neighbouring texts from all over the data, enough for this many windows of this length."""

    def passages() -> Iterator[list[Sample]]:
        passage: list[Sample] = []
        characters = 0
        for sample in samples:
            passage.append(sample)
            characters += len(sample.text or "")
            if characters >= length * _CHARACTERS_OF_A_TOKEN:
                yield passage
                passage = []
                characters = 0
        if passage:
            yield passage

    return chain.from_iterable(draw(passages(), max(windows, _FEWEST_PASSAGES)))


def _most_tokens(tokenizer: Tokenizer, data: Data, inputs: TokenInputs) -> int:
    """The length that the model fixes, or else the user's, or else the lowest limit that the configs give."""
    limits = (inputs.config.text_length or tokenizer.max_length, inputs.config.max_positions, _MAX_LENGTH)
    return inputs.ids.fixed(1) or data.max_length or min(filter(None, limits))


def _named(specs: Sequence[InputSpec], pattern: re.Pattern[str]) -> InputSpec | None:
    """The input whose name is one of the pattern's, or else the first that contains one."""
    exact = [spec for spec in specs if pattern.fullmatch(spec.name)]
    containing = [spec for spec in specs if pattern.search(spec.name.lower())]
    return next(iter(exact or containing), None)


def _shortened(sample: Sample, tokenizer: Tokenizer, length: int) -> Sample:
    second_text = sample.second_text and tokenizer.start_of(sample.second_text, length)
    return replace(sample, text=tokenizer.start_of(sample.text or "", length), second_text=second_text)


def _encoded(sample: Sample, prefixes: Prefixes, tokenizer: Tokenizer) -> TokenRow:
    if prefix := prefixes.before(sample):
        sample = replace(sample, prefix_tokens=tokenizer.leading_tokens(prefix))
    sample = prefixes.put_before(sample)
    if sample.is_chat:
        return TokenRow(sample, tokenizer.bare_ids(sample.text or ""))
    encoding = tokenizer.encode(sample.text or "", sample.second_text)
    if sample.second_text is None:
        return TokenRow(sample, encoding.ids)
    return TokenRow(sample, encoding.ids, encoding.type_ids)


def _arrays(batch: Sequence[TokenRow], inputs: TokenInputs, pad_id: int, width: int | None = None) -> Feed:
    width = inputs.ids.fixed(1) or width or max(len(row.ids) for row in batch)
    ids = np.full((len(batch), width), pad_id, np.int64)
    mask = np.zeros_like(ids)
    types = np.zeros_like(ids)
    for index, row in enumerate(batch):
        ids[index, : len(row.ids)] = row.ids
        mask[index, : len(row.ids)] = 1
        types[index, : len(row.types)] = row.types
    if inputs.fixed_past and inputs.mask is not None and inputs.mask.fixed(1) == inputs.fixed_past + width:
        mask = np.pad(mask, ((0, 0), (inputs.fixed_past, 0)))  # the cache comes first, and holds nothing yet
    filled = ((inputs.ids, ids), (inputs.mask, mask), (inputs.types, types))
    return {spec.name: array for spec, array in filled if spec is not None}
