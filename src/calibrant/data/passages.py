"""`Passage`: consecutive calls of a model that keeps a state, and `Player`, which runs them with that state carried."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np

from calibrant.data.sample import Sample
from calibrant.data.spec import Feed

Outputs = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Call:
    feed: Feed  # a state that the data lacks is zero
    samples: tuple[Sample, ...]
    origin: str


@dataclass(frozen=True, eq=False)
class Passage:
    """A recording, or a part of one. The calls before `start` only build up the state."""

    recording: Sequence[Call]
    start: int
    stop: int
    typical: int  # the call that stands for it, where only one is run
    states: Mapping[str, str]  # for each input that holds a state, the output that gives its next value

    @property
    def calls(self) -> Sequence[Call]:
        return self.recording[self.start : self.stop]

    def typical_only(self) -> Passage:
        return replace(self, start=self.typical, stop=self.typical + 1)

    def joined_feed(self) -> Feed:
        """The calls as the rows of one batch, without the states."""
        feeds = [call.feed for call in self.calls]
        arrays = {name: array for name, array in feeds[0].items() if name not in self.states}
        return {
            name: np.concatenate([feed[name] for feed in feeds]) if array.ndim else array
            for name, array in arrays.items()
        }


@runtime_checkable
class Stateful(Protocol):
    """A running model with a state of its own, which each call continues from."""

    def reset(self) -> None:
        """Go back to the initial state."""


class Player:
    """Runs one model on passages, for one thread. Later passages of a recording go on from where the last one ended.

    Args:
        run: Calls the model on a feed. It is reset for each recording if it is `Stateful`.
        prefers_given: Take a state from the data wherever that has one. Otherwise only a recording's first call does.
    """

    def __init__(self, run: Callable[[Feed, str], Outputs], prefers_given: bool = False) -> None:
        self._run = run
        self._prefers_given = prefers_given
        self._recording: Sequence[Call] = ()
        self._next = 0
        self._state: Feed = {}

    def play(self, passage: Passage) -> Iterator[tuple[Feed, Outputs]]:
        """The inputs and outputs of each of its calls, right after that call."""
        if passage.recording is not self._recording or passage.start < self._next:
            self._recording = passage.recording
            self._next = 0
            self._state = {}
            if isinstance(self._run, Stateful):
                self._run.reset()
        while self._next < passage.stop:
            call = passage.recording[self._next]
            feed = call.feed | self._state
            if self._prefers_given:
                feed |= {name: call.feed[name] for name in passage.states if call.feed[name].any()}
            outputs = self._run(feed, call.origin)
            self._state = {
                name: np.asarray(outputs[result], feed[name].dtype) for name, result in passage.states.items()
            }
            self._next += 1
            if self._next > passage.start:
                yield feed, outputs

    def joined_outputs(self, passage: Passage) -> dict[str, np.ndarray]:
        """The outputs of its calls as the rows of one batch. States are left out, unless there is nothing else."""
        by_name: dict[str, list[np.ndarray]] = {}
        for _, outputs in self.play(passage):
            for name in outputs.keys() - passage.states.values() or outputs:
                by_name.setdefault(name, []).append(np.atleast_1d(outputs[name]))
        return {name: _joined(by_name[name]) for name in outputs if name in by_name}


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    if len({array.shape[1:] for array in arrays}) > 1:
        return np.concatenate([array.ravel() for array in arrays])
    return np.concatenate(arrays)
