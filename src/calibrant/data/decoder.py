"""The inputs of a decoder that follow from its tokens: positions, and an empty cache."""

import re
from collections.abc import Sequence

import numpy as np

from calibrant.data.spec import Feed, InputSpec
from calibrant.errors import CalibrantError

POSITIONS = "position_ids"
_CACHE_SWITCHES = ("use_cache_branch", "past_sequence_length")  # zero while the cache is empty
_TOKEN_INPUTS = ("input_ids", "decoder_input_ids", "inputs_embeds", "tokens")
_CACHE_WORDS = {"key", "keys", "value", "k", "v", "kv"}  # not "values", which is a forecaster's history


def cache_names(specs: Sequence[InputSpec]) -> frozenset[str]:
    """The inputs that hold a decoder's cache.

    Forecasters also name inputs `past_...`, so the prefix is not enough. A cache has at least three axes, and either
    its name speaks of keys and values, or it holds floats in a model that reads tokens.
    """
    reads_tokens = any(spec.name in _TOKEN_INPUTS for spec in specs)
    names = set()
    for spec in specs:
        if not spec.name.startswith("past_") or len(spec.shape or ()) < 3:
            continue
        words = set(re.findall("[a-z]+", spec.name))
        if words & _CACHE_WORDS or (reads_tokens and spec.dtype.kind not in "iub"):
            names.add(spec.name)
    return frozenset(names)


def derived_names(specs: Sequence[InputSpec]) -> frozenset[str]:
    """The inputs that are filled in where the data lacks them."""
    caches = cache_names(specs)
    others = (POSITIONS, *_CACHE_SWITCHES) if caches else (POSITIONS,)
    return caches | {spec.name for spec in specs if spec.name in others}


def derived_inputs(specs: Sequence[InputSpec], feed: Feed) -> Feed:
    """The derived inputs that `feed` lacks, as they are in a decoder's first call."""
    derived = derived_names(specs)
    missing = [spec for spec in specs if spec.name in derived and spec.name not in feed]
    if not missing:
        return {}
    tokens = feed.get("input_ids", next(iter(feed.values()), None))
    if tokens is None or tokens.ndim < 2:
        raise CalibrantError(
            f"The data lacks the model's input {missing[0].name!r}, and has no tokens that it could follow from. "
            "Add that input."
        )
    filled = {}
    for spec in missing:
        if spec.name == POSITIONS:
            filled[spec.name] = _positions(tokens, feed.get("attention_mask")).astype(spec.dtype)
        elif spec.name in _CACHE_SWITCHES:
            filled[spec.name] = np.zeros([1 for _ in spec.shape or ()], spec.dtype)
        else:
            filled[spec.name] = _empty_cache(spec, len(tokens))
    return filled


def _positions(tokens: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Each token's place among those that are not padding. The mask may also cover a past."""
    if mask is None:
        mask = np.ones(tokens.shape[:2])
    positions = np.maximum(np.cumsum(mask, axis=1) - 1, 0)
    return positions[:, -tokens.shape[1] :]


def _empty_cache(spec: InputSpec, batch_size: int) -> np.ndarray:
    """Besides the batch, the one axis that the model leaves open is the length of the past, which is 0."""
    declared = spec.shape or ()
    stacks_keys_and_values = len(declared) == 5 and spec.fixed(0) is not None
    batch_axis = 1 if stacks_keys_and_values else 0
    open_axes = [axis for axis in range(len(declared)) if spec.fixed(axis) is None and axis != batch_axis]
    if len(open_axes) > 1:
        raise CalibrantError(
            f"The cache {spec.name!r} has the shape {declared}, with more sizes left open than the batch and the "
            "length of the past, so it cannot be filled in. Add it to the data, with a length of 0."
        )
    shape = [spec.fixed(axis) or 0 for axis in range(len(declared))]
    shape[batch_axis] = spec.fixed(batch_axis) or batch_size
    return np.zeros(shape, spec.dtype)
