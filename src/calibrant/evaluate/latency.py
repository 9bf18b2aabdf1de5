"""The latency of real use: of a batch, or for a decoder of the prompt and of each generated token."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from calibrant.data import Batch, Feed
from calibrant.errors import CalibrantError
from calibrant.evaluate.runnable import Run
from calibrant.evaluate.tasks.signature import is_cache
from calibrant.evaluate.timing import Latency, TimedCall, time_in_turns
from calibrant.support.progress import working_on


@working_on("Timing")
def measure_latencies(run_float: Run, run_quantized: Run, batch: Batch, is_language_model: bool) -> list[Latency]:
    """On a batch that both models have run before. The last is the one that counts most in use."""
    origin = batch.record.origin

    def timed(work: TimedCall, feed: Feed) -> Latency:
        return time_in_turns(work, lambda: run_float(feed, origin), lambda: run_quantized(feed, origin))

    has_cache = "input_ids" in batch.feed and any(map(is_cache, batch.feed))
    latencies = [timed(TimedCall.PROMPT if has_cache or is_language_model else TimedCall.BATCH, batch.feed)]
    if not has_cache:
        return latencies
    for prompt in (_first_text(batch.feed), batch.feed):  # text is generated one at a time, where the model allows
        try:
            step = next_token_feed(prompt, run_float(prompt, origin))
            if step is None:
                break
            run_float(step, origin)
            run_quantized(step, origin)
        except CalibrantError:
            continue  # it fixes its sizes, or its cache works in another way
        return [*latencies, timed(TimedCall.TOKEN, step)]
    return latencies


def next_token_feed(prompt: Feed, outputs: Mapping[str, Any]) -> Feed | None:
    """The inputs for one more token, with the cache that the prompt filled. None if that is not among the outputs."""
    pasts = [name for name in prompt if is_cache(name) and prompt[name].ndim > 1]
    presents = [name for name in outputs if is_cache(name)]
    if not pasts or len(pasts) != len(presents):
        return None
    step = dict(prompt)
    for past, in_order in zip(pasts, presents, strict=True):
        by_name = past.replace("past_key_values", "present").replace("past", "present")
        step[past] = outputs[by_name if by_name in outputs else in_order]
    step["input_ids"] = prompt["input_ids"][:, -1:]
    if "attention_mask" in prompt:
        step["attention_mask"] = np.pad(prompt["attention_mask"], ((0, 0), (0, 1)), constant_values=1)
    if "position_ids" in prompt:
        step["position_ids"] = prompt["position_ids"].max(axis=-1, keepdims=True) + 1
    if "cache_position" in prompt:
        step["cache_position"] = prompt["cache_position"][-1:] + 1
    if "token_type_ids" in prompt:
        step["token_type_ids"] = prompt["token_type_ids"][:, -1:]
    if "past_sequence_length" in prompt:
        step["past_sequence_length"] = prompt["past_sequence_length"] + prompt["input_ids"].shape[1]
    if "use_cache_branch" in prompt:
        step["use_cache_branch"] = np.ones_like(prompt["use_cache_branch"])
    return step


def _first_text(feed: Feed) -> Feed:
    rows = len(feed["input_ids"])
    first = {}
    for name, array in feed.items():
        if array.ndim == 5:  # keys and values in one array, with the batch on its second axis
            first[name] = array[:, :1]
        elif array.ndim > 1 and len(array) == rows:
            first[name] = array[:1]
        else:
            first[name] = array
    return first
