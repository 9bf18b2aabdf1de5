"""What the jobs ask of a model, whichever backend holds it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np

from calibrant.core.network.adaptation import Adaptation
from calibrant.core.network.graph import Network
from calibrant.core.network.layers import Layer
from calibrant.core.stats import Collector
from calibrant.data import Batch, Data, Feed, InputSpec
from calibrant.evaluate.analysis import Analysis
from calibrant.evaluate.runnable import Runnable
from calibrant.flow.walk import Section
from calibrant.graph.planning.needs import Needs
from calibrant.graph.planning.plan import Plan
from calibrant.graph.planning.target import Target
from calibrant.support.files import PathLike

Written = TypeVar("Written", covariant=True)

Providers = Sequence[Any] | None
"""ONNX Runtime's execution providers. Other backends refuse them."""


class Original(Protocol):
    """A model that was exported to another backend, and that the export is still verified against."""

    def __call__(self, feed: Feed, origin: str) -> Mapping[str, Any]:
        """As a `evaluate.runnable.Run`."""

    def flat_data(self, data: Data) -> Data:
        """Data for this model, as the export takes it."""


class BatchObserver(Protocol):
    """Runs the float model and counts its tensors. It is pickled on its way to another process."""

    def observe(self, batch: Batch, collector: Collector) -> None:
        """Add one batch's tensors to the collector."""


class Tracer(Protocol):
    """An observer that can also hand over all tensors of a run, which the estimate of sensitivity needs."""

    def trace(self, feed: Feed, origin: str) -> Mapping[str, np.ndarray]:
        """Every tensor of the main graph, by name."""

    def trace_in_stream(self, batch: Batch) -> Mapping[str, np.ndarray]:
        """The same for the typical call of a batch's passage, with the state that the calls before it leave."""


class Model(Protocol[Written]):
    """A float model that is ready to be quantized."""

    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def network(self) -> Network:
        """The model's operators and constants."""

    @property
    def inputs(self) -> Sequence[InputSpec]:
        """What a batch must hold."""

    def observer(self, needs: Needs) -> AbstractContextManager[BatchObserver]:
        """An observer of these tensors and views, for as long as the context lasts."""

    def sections(self, layers: Sequence[Layer], batches: Sequence[Batch]) -> Iterator[Section]:
        """The sections that lead to each of these linear layers, from the input on.

        Before the first section, a batch's feed is live. A layer that no section leads to cannot be walked.
        """

    def write(self, plan: Plan, target: Target) -> Written:
        """The quantized model. This one is left as it is."""


class Stored(Protocol):
    """A model as a file holds it, float or quantized."""

    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def files(self) -> Sequence[Path]:
        """The files that the model was read from, the main one first."""

    @property
    def size(self) -> int:
        """In bytes."""

    @property
    def specs(self) -> Sequence[InputSpec]:
        """What a batch must hold."""


@runtime_checkable
class HasSignatures(Protocol):
    """A `Stored` model that can have several entry points."""

    @property
    def signatures(self) -> Mapping[str, Stored]:
        """Each as a model of its own, by `Batch.signature`."""

    @property
    def first_signature(self) -> str:
        """The name of the one whose key is ""."""


class Prepared(Model[Stored], Protocol):
    """A `Model` that was read from a file, and is written to one."""

    @property
    def loaded(self) -> Stored:
        """The model as the user gave it."""

    @property
    def folded_away(self) -> frozenset[str]:
        """The float tensors of `loaded` that are no activations of `network`, and can still be observed."""


@runtime_checkable
class Adaptable(Protocol):
    """A `Prepared` model that can be changed for its target. Any other stays as it is."""

    def adapted(self, adaptation: Adaptation) -> Prepared:
        """The model with its target's rewrites and input shapes."""


Held = TypeVar("Held", bound=Stored)


class Backend(Protocol[Held]):
    """How one kind of model file is read, run and written."""

    name: str  # as in `Target.backend`
    suffixes: tuple[str, ...]  # of its files

    def holds(self, model: object) -> bool:
        """Whether this is what `load` or `Model.write` gave."""

    def load(self, model: Any) -> Held:
        """Open a file, or a model in memory. One that it `holds` is returned as it is."""

    def default_target(self, stored: Held) -> str:
        """The name of the runtime that such a file is for."""

    def prepare(self, stored: Held, providers: Providers, fingerprint: str | None) -> Prepared:
        """Ready to be quantized, with the statistics, checkpoint or plan of this fingerprint if there is one."""

    def runnable(self, stored: Held, target: Target | None, providers: Providers) -> Runnable:
        """A quantized model on its target; with no target, a float one on the runtime that is its reference."""

    def analyse(self, reference: Held, quantized: Held, batches: Sequence[Batch]) -> Analysis:
        """The error of each step of the quantized model."""

    def broken_rules(self, quantized: Held, target: Target) -> list[str]:
        """One message for each of the target's rules that the model breaks."""

    def versions(self, stored: Held) -> Mapping[str, Any]:
        """Of its format, for `inspect`."""


@runtime_checkable
class FileBackend(Backend[Held], Protocol):
    """A backend whose model is one file. An encoder with its decoder is not."""

    def session(self, stored: Held, target: Target | None, providers: Providers) -> Any:
        """The runtime's own object, which the user's metric scores."""

    def in_memory(self, stored: Held) -> Any:
        """A new copy, in the form that the runtime loads."""

    def save(self, stored: Held, path: PathLike) -> None:
        """Write it, whole or not at all."""
