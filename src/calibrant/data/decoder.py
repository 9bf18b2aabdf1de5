"""The inputs of a decoder that follow from its tokens: positions, and an empty cache."""

from collections.abc import Sequence

import numpy as np

from calibrant.data.spec import Feed, InputSpec


def is_derived(spec: InputSpec) -> bool:
    return spec.name in ("position_ids", "use_cache_branch") or spec.name.startswith(("past_key_values", "past_"))


def derived_inputs(specs: Sequence[InputSpec], feed: Feed) -> Feed:
    tokens = feed.get("input_ids", next(iter(feed.values()), None))
    if tokens is None or tokens.ndim < 2:
        return {}
    filled = {}
    for spec in specs:
        if spec.name in feed or not is_derived(spec):
            continue
        if spec.name == "position_ids":
            mask = feed.get("attention_mask", np.ones(tokens.shape[:2]))
            filled[spec.name] = np.maximum(np.cumsum(mask, axis=1) - 1, 0)[:, -tokens.shape[1] :].astype(spec.dtype)
        elif spec.name == "use_cache_branch":
            filled[spec.name] = np.zeros([1] * len(spec.shape or ()), spec.dtype)
        else:
            # The first free axis is the batch; the next is the length of the past.
            free = iter([len(tokens)] if spec.fixed(0) is None or len(spec.shape or ()) == 5 else [])
            shape = [size if isinstance(size, int) else next(free, 0) for size in spec.shape or ()]
            filled[spec.name] = np.zeros(shape, spec.dtype)
    return filled
