"""What the pipeline asks of a model, whichever backend holds it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import numpy as np

from calibrant.data import Batch, Data, Feed, InputSpec
from calibrant.network.graph import Network
from calibrant.network.layers import Layer
from calibrant.planning.needs import Needs
from calibrant.planning.plan import Plan
from calibrant.planning.target import Target
from calibrant.stats import Collector

Written = TypeVar("Written", covariant=True)

Run = Callable[[Feed, str], Mapping[str, Any]]
"""Calls a whole model on a feed, and gives its outputs by name. The text names the batch in errors."""


class Original(Protocol):
    """A model that was exported to another backend, and that the export is still verified against."""

    def __call__(self, feed: Feed, origin: str) -> Mapping[str, Any]:
        """As a `Run`."""

    def flat_data(self, data: Data) -> Data:
        """Data for this model, as the export takes it."""


Live = Mapping[str, Any]
"""One batch's values at a cut through the model, by name. Looking an array up may read it from disk."""


class Observer(Protocol):
    """Runs the float model and counts its tensors. It is pickled on its way to another process."""

    def observe(self, batch: Batch, collector: Collector) -> None:
        """Add one batch's tensors to the collector."""


class Tracer(Protocol):
    """An observer that can also hand over all tensors of a run, which the estimate of sensitivity needs."""

    def trace(self, feed: Feed, origin: str) -> Mapping[str, np.ndarray]:
        """Every tensor of the main graph, by name."""


class BlockRunner(Protocol):
    """A block that is loaded. Both methods give the values that the block adds, and may run on several threads."""

    def run_float(self, live: Live, batch: Batch) -> Live:
        """Run the block with the model's own weights."""

    def run_rounded(self, live: Live, batch: Batch) -> Live:
        """Run the block with the rounded weights of all layers solved so far."""


class Block(Protocol):
    """The part of a model between two cuts. It ends just before a group of layers that read one tensor."""

    @property
    def next_layers(self) -> Sequence[Layer]:
        """That group. After the block, its input is live under the first layer's `input`, if the batch reaches it."""

    @property
    def kept(self) -> Collection[str]:
        """The names that stay live after the block. All other values are freed."""

    def load(self, rounded: Mapping[str, np.ndarray]) -> AbstractContextManager[BlockRunner]:
        """Hold the block's weights for as long as the context lasts.

        `rounded` has the matrices of the layers that were solved since the last block, by layer name. The backend
        keeps those that later blocks still need.
        """


class Model(Protocol[Written]):
    """A float model that is ready to be quantized."""

    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def network(self) -> Network:
        """Its operators and constants."""

    @property
    def inputs(self) -> Sequence[InputSpec]:
        """What a batch must hold."""

    def observer(self, needs: Needs) -> AbstractContextManager[Observer]:
        """An observer of these tensors and views, for as long as the context lasts."""

    def blocks(self, layers: Sequence[Layer], batches: Sequence[Batch]) -> Iterator[Block]:
        """The blocks that lead to each of these linear layers, from the input on.

        Before the first block, a batch's feed is live. A layer that no block leads to cannot be walked.
        """

    def write(self, plan: Plan, target: Target) -> Written:
        """The quantized model. This one is left as it is."""
