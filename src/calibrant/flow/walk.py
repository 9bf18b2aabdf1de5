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
from typing import NamedTuple, Protocol

import numpy as np

from calibrant.core.network.graph import Network
from calibrant.core.network.layers import Layer
from calibrant.core.stats import GramStats
from calibrant.data import Batch
from calibrant.flow.gram import Pair, input_gram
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

    def load(self, rounded: Mapping[str, np.ndarray]) -> AbstractContextManager[SectionRunner]:
        """Hold the section's weights for as long as the context lasts.

        `rounded` has the matrices of the layers that were solved since the last section, by layer name. The backend
        keeps those that later sections still need.
        """


class Stream(NamedTuple):
    """One batch on its way through both models."""

    batch: Batch
    exact: Activations
    rounded: Activations


Solve = Callable[[Sequence[Layer], GramStats | None], Mapping[str, np.ndarray]]
"""Solves a group of layers from the Gram matrix of its input, if the data reached it. Gives each layer's new matrix."""


@contextmanager
def temporary_store(memory_budget: int | None = None) -> Iterator[Store]:
    """Room for activations, for as long as the context lasts."""
    with tempfile.TemporaryDirectory(prefix="calibrant-") as folder:
        yield Store(Path(folder), memory_budget or MEMORY_BUDGET)


def walk_through(network: Network, sections: Iterable[Section], streams: Sequence[Stream], solve: Solve) -> None:
    """Advance the streams through some sections, and solve the layers that follow each. A later call may go on."""
    newly_rounded: Mapping[str, np.ndarray] = {}
    with one_blas_thread():
        for section in sections:
            _run_section(section, newly_rounded, streams)
            if section.next_layers:
                pairs = [Pair(stream.exact, stream.rounded) for stream in streams]
                newly_rounded = solve(section.next_layers, input_gram(network, section.next_layers, pairs))


def rows_to_walk(columns: int) -> int:
    """The rows of input that are worth walking with, if the widest layer has this many columns."""
    return max(_FEWEST_ROWS, _ROWS_PER_COLUMN * columns)


def _run_section(section: Section, newly_rounded: Mapping[str, np.ndarray], streams: Sequence[Stream]) -> None:
    with section.load(newly_rounded) as runner:

        def advance(stream: Stream) -> None:
            stream.exact.advance(runner.run_float(stream.exact, stream.batch), section.kept)
            stream.rounded.advance(runner.run_rounded(stream.rounded, stream.batch), section.kept)

        parallel_map(advance, streams)
