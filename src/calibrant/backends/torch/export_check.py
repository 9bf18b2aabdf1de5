"""Checks an exported model against its module, also at batch sizes and lengths that the exporter did not see.

The exporter follows one call. A `len(x)`, a loop or a branch on a size is then fixed in the model, often with no error.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from calibrant.backends.onnx.load import LoadedModel
from calibrant.backends.onnx.session import Session
from calibrant.data import Feed
from calibrant.errors import CalibrantError
from calibrant.evaluate.runnable import Run

# The error's norm, as a share of the output's. Float32 sums in another order stay far below it, and int8 is above it.
_TOLERANCE = 1e-3
_NOISE_FLOOR = 1e-5  # for outputs that are next to zero
_REMEDY = "Use x.shape[0] in place of len(x), and no Python loop or branch over a size."


class FreeAxis(Enum):
    """What a free axis stands for."""

    BATCH = "batch size"
    LENGTH = "length"


_SMALLEST = {FreeAxis.BATCH: 1, FreeAxis.LENGTH: 2}

Axes = Mapping[str, frozenset[int]]
"""Some axes of each input, by its name."""


class Flaw(NamedTuple):
    """A way in which the model is not the module."""

    size: FreeAxis | None  # None if it is wrong even at the sizes of the example
    message: str


def find_flaws(exported: LoadedModel, module: Run, example: Feed, free: Mapping[FreeAxis, Axes]) -> Iterator[Flaw]:
    """`free` has the axes that should take any size."""
    session = Session.of(exported.model, exported.name, level="none")
    specs = exported.specs
    example = {spec.name: example[spec.name].astype(spec.dtype) for spec in specs}
    if problem := difference(session, module, example):
        yield Flaw(
            None,
            f"The export of {exported.name} is WRONG before any quantization: on the batch that it was made from, "
            f"{problem}. Check for code that the exporter cannot follow, such as NumPy's.",
        )
        return

    for size, wanted in free.items():
        axes = {spec.name: frozenset(axis for axis in wanted[spec.name] if not spec.fixed(axis)) for spec in specs}
        seen = max((example[name].shape[axis] for name in axes for axis in axes[name]), default=0)
        for unseen in _unseen_sizes(seen, _SMALLEST[size]) if seen else ():
            if problem := difference(session, module, _resized(example, axes, seen, unseen)):
                yield Flaw(
                    size,
                    f"The export of {exported.name} is WRONG at a {size.value} of {unseen}, which it accepts: "
                    f"{problem}. It was made at {seen}. {_REMEDY}",
                )
                break


def fixed_sizes(exported: LoadedModel, free: Mapping[FreeAxis, Axes]) -> Iterator[str]:
    """A warning for each size that should have been free."""
    for size, axes in free.items():
        fixed = [spec.fixed(axis) for spec in exported.specs for axis in axes[spec.name] if spec.fixed(axis)]
        if fixed:
            yield f"The export of {exported.name} takes only a {size.value} of {fixed[0]}. {_REMEDY}"


def _unseen_sizes(seen: int, smallest: int) -> list[int]:
    """The smallest, and one on either side. A size of 1 was exported as 2."""
    larger = max(seen * 3 // 2, seen + 2)
    return [size for size in dict.fromkeys([smallest, seen // 2 + 1, larger]) if size != seen]


def _resized(example: Feed, axes: Axes, longest: int, size: int) -> Feed:
    """Cut or repeated along these axes. The `longest` get this size, and the others keep their proportion."""
    feed = {}
    for name, array in example.items():
        for axis in axes[name]:
            count = max(array.shape[axis] * size // longest, 1)
            array = array.take(np.arange(count), axis, mode="wrap")
        feed[name] = array
    return feed


def difference(session: Session, module: Run, feed: Feed) -> str | None:
    """How the model differs from the module on a feed. None also if the module has no one answer to it."""
    try:
        expected = module(feed, "a trial batch")
    except CalibrantError:
        return None
    try:
        actual = session.run(feed, "a trial batch")
    except CalibrantError:
        return "it fails where the module runs"
    differing = [name for name in expected if not _agree(expected[name], actual[name])]
    if not differing:
        return None
    is_random = not _agree(expected[differing[0]], module(feed, "a trial batch")[differing[0]])
    return None if is_random else f"its output {differing[0]!r} is not the module's"


def _agree(expected: Any, actual: Any) -> bool:
    # A `squeeze()` in the module also drops the batch axis when there is one sample.
    expected = np.squeeze(expected)
    actual = np.squeeze(actual)
    if expected.shape != actual.shape:
        return False
    finite = np.isfinite(expected)
    wanted = expected[finite].astype(np.float64)
    error = np.linalg.norm(wanted - actual[finite])
    return bool(error <= _TOLERANCE * np.linalg.norm(wanted) + _NOISE_FLOOR)
