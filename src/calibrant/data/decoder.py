"""The inputs of a decoder that follow from its tokens and its config: positions, and an empty cache."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calibrant.data.model_config import ModelConfig
from calibrant.data.spec import Feed, InputSpec
from calibrant.errors import CalibrantError

POSITIONS = "position_ids"
CACHE_POSITIONS = "cache_position"  # where in the cache each token goes; it has no batch axis
_ZERO_AT_FIRST = ("use_cache_branch", "past_sequence_length", "num_logits_to_keep")  # 0 logits to keep means all
_TOKEN_INPUTS = ("input_ids", "decoder_input_ids", "inputs_embeds", "tokens")
_CACHE_WORDS = {"key", "keys", "value", "k", "v", "kv"}  # not "values", which is a forecaster's history
_LENGTH_AXIS = re.compile("past|seq|len", re.IGNORECASE)
_NO_CONFIG = ModelConfig()


def with_declared_caches(specs: Sequence[InputSpec], config: ModelConfig) -> list[InputSpec]:
    """The inputs, with those marked that the config declares to be caches."""
    return [replace(spec, is_cache=True) if config.names_a_cache(spec.name) else spec for spec in specs]


def cache_names(specs: Sequence[InputSpec]) -> frozenset[str]:
    """The inputs that hold a decoder's cache.

    Forecasters also name inputs `past_...`, so the prefix is not enough. A cache has at least three axes, and either
    its name speaks of keys and values, or it holds floats in a model that reads tokens.
    """
    reads_tokens = any(spec.name in _TOKEN_INPUTS for spec in specs)
    names = {spec.name for spec in specs if spec.is_cache}
    for spec in specs:
        if not spec.name.startswith("past_") or len(spec.shape or ()) < 3:
            continue
        words = set(re.findall("[a-z]+", spec.name))
        if words & _CACHE_WORDS or (reads_tokens and spec.dtype.kind not in "iub"):
            names.add(spec.name)
    return frozenset(names)


def fixed_past_length(specs: Sequence[InputSpec]) -> int:
    """The length of a cache of the shape (batch, heads, past, head size), or 0 unless the model fixes it."""
    caches = cache_names(specs)
    return next((spec.fixed(2) or 0 for spec in specs if spec.name in caches and len(spec.shape or ()) == 4), 0)


def derived_names(specs: Sequence[InputSpec]) -> frozenset[str]:
    """The inputs that are filled in where the data lacks them."""
    caches = cache_names(specs)
    others = (POSITIONS, CACHE_POSITIONS, *_ZERO_AT_FIRST) if caches else (POSITIONS,)
    return caches | {spec.name for spec in specs if spec.name in others}


def derived_inputs(specs: Sequence[InputSpec], feed: Feed, config: ModelConfig = _NO_CONFIG) -> Feed:
    """The derived inputs that `feed` lacks, as they are in a decoder's first call."""
    derived = derived_names(with_declared_caches(specs, config))
    missing = [spec for spec in specs if spec.name in derived and spec.name not in feed]
    if not missing:
        return {}
    tokens = _tokens(feed)
    if tokens is None or tokens.ndim < 2:
        raise CalibrantError(
            f"The data lacks the model's input {missing[0].name!r}, and has no tokens that it could follow from. "
            "Add that input."
        )
    mask = feed.get("decoder_attention_mask" if "decoder_input_ids" in feed else "attention_mask")
    filled = {}
    for spec in missing:
        if spec.name == POSITIONS:
            filled[spec.name] = _positions(spec, tokens, mask, config.first_position)
        elif spec.name == CACHE_POSITIONS:
            filled[spec.name] = np.arange(tokens.shape[1], dtype=spec.dtype)
        elif spec.name in _ZERO_AT_FIRST:
            filled[spec.name] = np.zeros([1 for _ in spec.shape or ()], spec.dtype)
        else:
            filled[spec.name] = np.zeros(_empty_cache_shape(spec, len(tokens), config), spec.dtype)
    return filled


def _tokens(feed: Feed) -> np.ndarray | None:
    for name in ("decoder_input_ids", *_TOKEN_INPUTS):
        if name in feed:
            return feed[name]
    return next(iter(feed.values()), None)


def _positions(spec: InputSpec, tokens: np.ndarray, mask: np.ndarray | None, first: int) -> np.ndarray:
    """Each token's place among those that are not padding. The mask may also cover a past."""
    if mask is None or mask.ndim != 2:
        mask = np.ones(tokens.shape[:2])
    positions = first + np.maximum(np.cumsum(mask, axis=1) - 1, 0)
    if first:  # such a model keeps the position before the first for padding
        positions = np.where(mask, positions, first - 1)
    positions = positions[:, -tokens.shape[1] :].astype(spec.dtype)
    if len(spec.shape or ()) == 3 and (copies := spec.fixed(0)):
        return np.stack([positions] * copies)  # time, height and width, which are alike for text
    return positions


def _empty_cache_shape(spec: InputSpec, batch_size: int, config: ModelConfig) -> list[int]:
    """The past has a length of 0. The other sizes come from the graph, or from the config where it leaves them open."""
    declared = spec.shape or ()
    stacks_keys_and_values = len(declared) == 5 and spec.fixed(0) is not None
    batch_axis = 1 if stacks_keys_and_values else 0
    sizes = [spec.fixed(axis) for axis in range(len(declared))]
    if sizes[batch_axis] is None and "head" not in str(declared[batch_axis]):
        sizes[batch_axis] = batch_size
    elif sizes[batch_axis] is None and config.kv_heads:  # as in BLOOM's "batch_size x num_heads"
        sizes[batch_axis] = batch_size * config.kv_heads

    past_axis = _past_axis(spec, batch_axis)
    if past_axis is not None:
        sizes[past_axis] = 0
        other_axes = [axis for axis in range(batch_axis + 1, len(declared)) if axis != past_axis]
        if len(other_axes) == 2:  # in every layout, the heads come before their size
            heads_axis, size_axis = other_axes
            sizes[heads_axis] = sizes[heads_axis] or config.kv_heads
            sizes[size_axis] = sizes[size_axis] or config.head_size

    if None in sizes:
        raise CalibrantError(
            f"The cache {spec.name!r} has the shape {declared}, with more sizes left open than the batch and the "
            "length of the past, and no config gives them. Add it to the data, with a length of 0, or give the "
            "model's folder with its config.json."
        )
    return [size for size in sizes if size is not None]


def _past_axis(spec: InputSpec, batch_axis: int) -> int | None:
    """The only open axis, or the only one named like a length, or else the last but one, as transformers has it."""
    declared = spec.shape or ()
    open_axes = [axis for axis in range(batch_axis + 1, len(declared)) if spec.fixed(axis) is None]
    lengths = [axis for axis in open_axes if _LENGTH_AXIS.search(str(declared[axis]))]
    usual = [axis for axis in open_axes if axis == len(declared) - 2]
    for candidates in (open_axes, lengths, usual):
        if len(candidates) == 1:
            return candidates[0]
    return None
