"""Sorts the data of a model with a state into recordings, and cuts those into the passages that are its batches."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, pairwise

import numpy as np
import xxhash

from calibrant.data.passages import Call, Passage
from calibrant.data.spec import Feed, InputSpec, batch_rows

# A longer recording starts again from the initial state, so that it fits in memory and can be replayed.
_MOST_CALLS = 16_384
_MOST_BYTES = 256 << 20
_LEAST_CALL_BYTES = 1024  # what a call's own records take
# Fewer recordings are cut into about this many passages, so that some can be held out.
_ENOUGH_PASSAGES = 96


def is_stream(specs: Sequence[InputSpec], given: Collection[str] | None = None) -> bool:
    """Whether calls depend on each other. `given` are the inputs that the data holds, by default all."""
    if any(spec.model_keeps_state for spec in specs):
        return True
    return bool(handed_states(specs, [spec.name for spec in specs] if given is None else given))


def handed_states(specs: Sequence[InputSpec], given: Collection[str]) -> dict[str, str]:
    """By input, its output. An input that only has an output's shape is a state if the data lacks it."""
    return {
        spec.name: spec.state.output
        for spec in specs
        if spec.state and (spec.state.is_certain or spec.name not in given)
    }


def initial_states(specs: Sequence[InputSpec], feed: Feed) -> Feed:
    """Zeros for the states that `feed` lacks. A lone free axis is taken for the batch's."""
    states = {}
    for spec in specs:
        if spec.state and spec.name not in feed:
            sizes = [spec.fixed(axis) for axis in range(len(spec.shape or ()))]
            free = batch_rows(feed) if sizes.count(None) == 1 else 1
            states[spec.name] = np.broadcast_to(np.zeros((), spec.dtype), [size or free for size in sizes])
    return states


def passages(calls_by_item: Iterable[Iterable[Call]], states: dict[str, str]) -> Iterator[Passage]:
    """Each item with several calls is a recording, and so is each run of items with one."""
    recordings = _recordings(calls_by_item)
    first = []
    size = 0
    for recording in recordings:
        first.append(recording)
        size += len(recording) * _size(recording[0])
        if len(first) == _ENOUGH_PASSAGES or size > _MOST_BYTES:
            break
    wanted = math.ceil(_ENOUGH_PASSAGES / max(len(first), 1))
    for recording in chain(iter(first), recordings):
        count = min(wanted, len(recording))
        for start, stop in pairwise(len(recording) * part // count for part in range(count + 1)):
            # The typical call is drawn, since recordings tend to begin and end in silence.
            anywhere = xxhash.xxh3_64_intdigest(recording[start].origin.encode(errors="replace"))
            yield Passage(recording, start, stop, start + anywhere % (stop - start), states)


def _recordings(calls_by_item: Iterable[Iterable[Call]]) -> Iterator[list[Call]]:
    recording: list[Call] = []
    for call, starts_one in _marked(calls_by_item):
        if recording and (starts_one or not _can_follow(call, recording)):
            yield recording
            recording = []
        recording.append(call)
    if recording:
        yield recording


def _marked(calls_by_item: Iterable[Iterable[Call]]) -> Iterator[tuple[Call, bool]]:
    """Each call, and whether the way that the data is divided makes it the first of a recording."""
    follows_a_recording = False
    for calls in map(iter, calls_by_item):
        first = next(calls, None)
        second = next(calls, None)
        if first:
            yield first, follows_a_recording or second is not None
            follows_a_recording = second is not None
        if second:
            yield from ((call, False) for call in chain([second], calls))


def _can_follow(call: Call, recording: Sequence[Call]) -> bool:
    has_room = len(recording) < min(_MOST_CALLS, _MOST_BYTES // _size(call))
    return has_room and all(array.shape == recording[0].feed[name].shape for name, array in call.feed.items())


def _size(call: Call) -> int:
    """A state that was filled in takes no memory."""
    return max(sum(array.nbytes for array in call.feed.values() if array.flags.c_contiguous), _LEAST_CALL_BYTES)
