"""The walk: solves weights below 8 bits one group of layers at a time, from the input to the output.

The float model and the one quantized so far run side by side. For each section:

1. Load it, run every batch through it in both models, and free it.
2. Sum the Gram matrix of the input of the layers that follow it, and of the error that has built up there.
3. Solve those layers, so that they make up for some of that error. The next section runs with the result.

One section's weights and one group's Gram matrices are in memory. Activations beyond a budget wait on disk.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from calibrant.core.network.layers import Layer
from calibrant.data import Batch
from calibrant.flow.gram import Pair
from calibrant.flow.spill import Activations, Live, Store
from calibrant.support.parallel import one_blas_thread, parallel_map

MEMORY_BUDGET = 2 << 30  # bytes of activations
# The rows of input to walk with. Time grows with them, and the benchmark's perplexities barely improve beyond.
_FEWEST_ROWS = 8192
_ROWS_PER_COLUMN = 3


class SectionRunner(Protocol):
    """A section that is loaded. Both methods give the values that the section adds, and may run on several threads."""

    def run_float(self, live: Live, batch: Batch) -> Live:
        """Run the section with the model's own weights."""

    def run_rounded(self, live: Live, batch: Batch) -> Live:
        """Run the section with the rounded weights of all layers solved so far."""


class Section(Protocol):
    """The part of a model between two cuts. It ends just before a group of layers that read one tensor."""

    @property
    def next_layers(self) -> Sequence[Layer]:
        """The group that follows. Its input is then live under the first layer's `input`, if the batch reaches it."""

    @property
    def kept(self) -> Collection[str]:
        """The names that stay live after the section. All other values are freed."""

    def load(self, rounded: Mapping[str, Any]) -> AbstractContextManager[SectionRunner]:
        """Hold the section's weights for as long as the context lasts.

        `rounded` has the matrices of the layers that were solved since the last section, by layer name. The backend
        keeps those that later sections still need.
        """


class Stream(NamedTuple):
    """One batch on its way through both models."""

    batch: Batch
    exact: Activations
    rounded: Activations


AnySection = TypeVar("AnySection", bound=Section)


@contextmanager
def temporary_store(memory_budget: int | None = None) -> Iterator[Store]:
    """Room for activations, for as long as the context lasts."""
    with tempfile.TemporaryDirectory(prefix="calibrant-", ignore_cleanup_errors=True) as folder:
        yield Store(Path(folder), memory_budget or MEMORY_BUDGET)


def walk_through(
    sections: Iterable[AnySection],
    streams: Sequence[Stream],
    solve: Callable[[AnySection, Sequence[Pair]], Mapping[str, Any]],
) -> None:
    """Advance the streams through some sections, and solve what follows each. A later call may go on.

    `solve` gets a section that has run, and each batch's live values. It gives the new weights of the layers that
    follow, by their names.
    """
    pairs = [Pair(stream.exact, stream.rounded) for stream in streams]
    newly_rounded: Mapping[str, Any] = {}
    with one_blas_thread():
        for section in sections:
            _run_section(section, newly_rounded, streams)
            newly_rounded = solve(section, pairs)


def rows_to_walk(columns: int) -> int:
    """The rows of input that are worth walking with, if the widest layer has this many columns."""
    return max(_FEWEST_ROWS, _ROWS_PER_COLUMN * columns)


def _run_section(section: Section, newly_rounded: Mapping[str, Any], streams: Sequence[Stream]) -> None:
    with section.load(newly_rounded) as runner:

        def advance(task: tuple[Callable[[Live, Batch], Live], Activations, Batch]) -> None:
            run, live, batch = task
            live.advance(run(live, batch), section.kept)

        in_float = [(runner.run_float, stream.exact, stream.batch) for stream in streams]
        parallel_map(advance, [*in_float, *((runner.run_rounded, each.rounded, each.batch) for each in streams)])
