"""Runs the float model over batches, and feeds its tensors to their statistics.

Every session has one thread, so that values do not depend on the number of cores. Batches run side by side instead.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.chain import Chain, StagedSegment, stage_segments
from calibrant.backends.onnx.folded import constant_names, pruned_to
from calibrant.backends.onnx.save import WeightFolder, staging
from calibrant.backends.onnx.segments import Cutter, can_fetch, split
from calibrant.backends.onnx.session import Level, Providers, Session
from calibrant.backends.onnx.taps import Tap, add_taps
from calibrant.core.network.graph import Network
from calibrant.core.network.layers import find_layers
from calibrant.core.stats import Collector, Tally, View
from calibrant.data import Batch, Feed, Player

# A network counts as convolutional if more than this share of its layers are convolutions.
_CONVOLUTIONAL_SHARE = 0.25


@dataclass(frozen=True)
class Probe:
    """A model cut into segments that give some of its tensors."""

    segments: Sequence[StagedSegment]
    taps: Sequence[Tap]
    level: Level
    is_constant: bool = False  # its tensors do not depend on the data, so only the first batch counts them

    @classmethod
    def of(cls, model: ir.Model, network: Network, tensors: Collection[str], stage: WeightFolder) -> Probe:
        """A probe for these tensors of a model, which `network` describes. The model is changed by the taps."""
        taps = add_taps(model, tensors)
        fetch = {output for tap in taps for output in tap.outputs}
        # Fusions change the last bit of a value, and fetching a tensor prevents them. So they are allowed only where
        # they pay most, and there every layer's output is fetched whether or not it is wanted.
        layers = find_layers(network)
        convolutions = sum(layer.op.kind == "Conv" for layer in layers)
        is_convolutional = convolutions > _CONVOLUTIONAL_SHARE * len(layers)
        if is_convolutional:
            fetch |= {network.after_activation(layer.output) for layer in layers}
        return cls(stage_segments(split(model, fetch), stage), taps, "all" if is_convolutional else "none")


def probes_of_folded(unfolded: ir.Model, tensors: Collection[str], stage: WeightFolder) -> Iterator[Probe]:
    """Probes for tensors that only the model before folding has. They run no more of it than they must."""
    if not tensors:
        return
    constants = constant_names(unfolded).intersection(tensors)
    for names, is_constant in ((constants, True), (set(tensors) - constants, False)):
        if names:
            segments = stage_segments(split(pruned_to(unfolded, names), names), stage)
            yield Probe(segments, [Tap(name, name) for name in sorted(names)], "none", is_constant)


def traced_skeleton(model: ir.Model, stage: WeightFolder) -> bytes:
    """The model with every tensor of its main graph as an output. The model loses its inner shapes."""
    cutter = Cutter(model)
    values = (value for node in cutter.nodes for value in node.outputs)
    tensors = {str(value.name) for value in values if can_fetch(value)}
    return stage.skeleton(cutter.segment(0, len(cutter.nodes), tensors).model)


@dataclass(frozen=True)
class Setup:
    """What an observer is made from. With the weights of its stage, it is all that a worker needs."""

    name: str
    probes: Sequence[Probe]
    views: Collection[View]
    traced: bytes  # see `traced_skeleton`
    providers: Providers


class OnnxObserver:
    """Counts the tensors that its probes give. Its methods may run on several threads, and it can be pickled."""

    def __init__(self, setup: Setup, stage: WeightFolder) -> None:
        self._setup = setup
        self._stage = stage
        self._chains = [
            Chain(probe.segments, setup.name, stage, providers=setup.providers, level=probe.level, threads=1)
            for probe in setup.probes
        ]
        self._views: dict[str, list[View]] = defaultdict(list)
        for view in setup.views:
            self._views[view.tensor].append(view)
        self._tracer: Session | None = None
        self._opening = threading.Lock()
        self._per_thread = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._unpickled, (self._setup, self._stage.weights.read_bytes())

    @classmethod
    def _unpickled(cls, setup: Setup, weights: bytes) -> OnnxObserver:
        """A worker may be killed at any time, so it opens every session now and keeps no file."""
        with staging() as stage:
            stage.weights.write_bytes(weights)
            observer = cls(setup, stage)
            observer._open_tracer()
        return observer

    def observe(self, batch: Batch, collector: Collector) -> None:
        """Add one batch's tensors to the collector."""
        if batch.passage is None:
            self._observe_call(batch.feed, batch, collector, is_first=batch.record.position == 0)
            return
        tally = Tally(collector, batch.record)
        for index, (feed, _) in enumerate(self._player().play(batch.passage)):
            self._observe_call(feed, batch, tally, is_first=batch.record.position == index == 0)
        tally.close()

    def trace(self, feed: Feed, origin: str) -> dict[str, np.ndarray]:
        """Every input and computed tensor of the main graph, by name, with no fusion. `origin` names the feed."""
        return {**feed, **self._open_tracer().run(feed, origin)}

    def trace_in_stream(self, batch: Batch) -> dict[str, np.ndarray]:
        """As `trace`, for the typical call of a passage."""
        assert batch.passage
        ((_, values),) = self._player().play(batch.passage.typical_only())
        return dict(values)

    def _player(self) -> Player:
        return vars(self._per_thread).setdefault("player", Player(self.trace, prefers_given=True))

    def _observe_call(self, feed: Feed, batch: Batch, collector: Collector | Tally, is_first: bool) -> None:
        for probe, chain in zip(self._setup.probes, self._chains, strict=True):
            if probe.is_constant and not is_first:
                continue
            self._count(probe, feed, batch, collector)
            for fetched in chain.run(feed, batch.record.origin):
                self._count(probe, fetched, batch, collector)
                del fetched  # or it would stay in memory during the next segment

    def _count(self, probe: Probe, fetched: Feed, batch: Batch, collector: Collector | Tally) -> None:
        for tap in probe.taps:
            if tap.values in fetched:
                collector.observe(batch.record, tap.tensor, tap.calls(fetched), self._views.get(tap.tensor, ()))

    def _open_tracer(self) -> Session:
        with self._opening:
            if self._tracer is None:
                path = self._stage.write(self._setup.traced)
                providers = self._setup.providers
                self._tracer = Session(
                    path, self._setup.name, providers=providers, level="none", threads=1, pooled=True, packed=False
                )
            return self._tracer
