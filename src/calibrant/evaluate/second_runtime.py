"""Checks a model on a second runtime that loads the same file, but has kernels of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np

from calibrant.data import Batch, Feed
from calibrant.evaluate.metrics import Error
from calibrant.evaluate.runnable import Run, answering
from calibrant.evaluate.verdict import Finding, Verdict

_MOST_CALLS = 64  # of a recording, from its start
# Integer kernels round differently, so on a few batches two right runtimes can be this far apart.
_LEEWAY_DB = 3.0
_AMPLE_DB = 40.0  # beyond this, a difference harms nothing


class Refusal(Exception):
    """The runtime does not load or run the model. The message is its reason."""


class Session(Protocol):
    note: str  # what it takes to run the model there

    def __call__(self, feed: Feed, origin: str) -> Mapping[str, Any]: ...


@dataclass(frozen=True)
class SecondRuntime:
    name: str
    start: Callable[[], AbstractContextManager[Session]]


@runtime_checkable
class HasSecondRuntime(Protocol):
    @property
    def second_runtime(self) -> SecondRuntime | None:
        """None if it is not installed, or not meant for such a model."""


def check_on(
    second: SecondRuntime, run_float: Run, run_quantized: Run, batches: Sequence[Batch]
) -> tuple[str, list[Finding]]:
    """A row for the table, and a finding if the model is worse there than on the runtime that verified it."""
    batches = [_from_the_start(batch) for batch in batches]
    try:
        with second.start() as session:
            there = list(map(answering(session), batches))
    except Refusal as refusal:
        return f"does not run there: {refusal}", []
    want = list(map(answering(run_float), batches))
    errors_here = _sqnrs(want, map(answering(run_quantized), batches))
    errors_there = _sqnrs(want, there)
    if not errors_here:
        return f"runs, with {session.note}", []

    name = max(errors_here, key=lambda name: min(errors_here[name], _AMPLE_DB) - errors_there[name])
    figures = f"{errors_there[name]:.1f} dB there, and {errors_here[name]:.1f} dB on the runtime above"
    row = f"runs, with {session.note}; on {len(batches)} batches, {name!r} has {figures}"
    if errors_there[name] >= min(errors_here[name], _AMPLE_DB) - _LEEWAY_DB:
        return row, []
    cause = f"on {second.name}, output {name!r} has only {errors_there[name]:.1f} dB"
    return row, [Finding(Verdict.DIFFERENT, cause, f"Do not ship it to {second.name}, or try other --activations.")]


def _from_the_start(batch: Batch) -> Batch:
    if batch.passage is None:
        return batch
    stop = min(len(batch.passage.recording), _MOST_CALLS)
    return replace(batch, passage=replace(batch.passage, start=0, stop=stop))


def _sqnrs(want: Sequence[Mapping[str, Any]], got: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Of each float output, where the shapes agree."""
    errors: dict[str, Error] = {}
    for before, after in zip(want, got, strict=True):
        for name, values in before.items():
            if values.dtype.kind == "f":
                error = errors.setdefault(name, Error())
                if np.size(after[name]) == values.size:
                    error.add(values, after[name])
    return {name: error.sqnr_db for name, error in errors.items()}
