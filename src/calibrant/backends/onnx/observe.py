"""Runs the float model over batches and feeds the tapped tensors to their statistics."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import onnx_ir as ir

from calibrant.backends.onnx.chain import Chain
from calibrant.backends.onnx.save import Stage, staging
from calibrant.backends.onnx.segments import Segment, even_cuts, split
from calibrant.backends.onnx.session import Level, Providers, release_pool
from calibrant.backends.onnx.taps import Tap, add_taps
from calibrant.data import Batch
from calibrant.network.graph import Network
from calibrant.network.layers import find_layers
from calibrant.planning.needs import Needs
from calibrant.stats import Collector, View


@dataclass(frozen=True)
class Probe:
    """A model cut up and tapped. With its stage's weights, it is all that a worker needs."""

    name: str
    segments: list[Segment]
    taps: list[Tap]
    views: Collection[View]
    level: Level
    providers: Providers

    @classmethod
    def of(
        cls,
        stage: Stage,
        model: ir.Model,
        network: Network,
        name: str,
        tensors: Collection[str],
        views: Collection[View],
        providers: Providers = None,
    ) -> Probe:
        skeleton = stage.skeleton(model)
        taps = add_taps(skeleton.graph, tensors)
        fetch = {output for tap in taps for output in tap.outputs}
        # Fusions change the last bit, so only those that taps cannot undo are allowed: a convolution with its Relu.
        layers = find_layers(network)
        convolutional = 4 * sum(layer.op.kind == "Conv" for layer in layers) > len(layers)
        if convolutional:
            fetch |= {network.after_activation(layer.output) for layer in layers}
        segments = split(skeleton, even_cuts(skeleton.graph), fetch)
        return cls(name, segments, taps, views, "all" if convolutional else "none", providers)


class Observer:
    """Sessions have one thread each, so that values do not depend on the number of cores; batches run side by side."""

    def __init__(self, probe: Probe, stage: Stage) -> None:
        self._probe = probe
        self._stage = stage
        self._chain = Chain(probe.segments, probe.name, stage, providers=probe.providers, level=probe.level, threads=1)
        self._views = defaultdict(list)
        for view in probe.views:
            self._views[view.tensor].append(view)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self._probe, self._stage.weights.read_bytes())

    def observe(self, batch: Batch, collector: Collector) -> None:
        for fetched in chain([dict(batch.feed)], self._chain.run(batch.feed, batch.record.origin)):
            for tap in self._probe.taps:
                if tap.values in fetched:
                    collector.observe(batch.record, tap.tensor, tap.calls(fetched), self._views.get(tap.tensor, ()))
            del fetched


def _rebuilt(probe: Probe, weights: bytes) -> Observer:
    with staging() as stage:
        stage.weights.write_bytes(weights)
        return Observer(probe, stage)


@contextmanager
def observing(model: ir.Model, network: Network, name: str, needs: Needs, providers: Providers) -> Iterator[Observer]:
    with staging() as stage:
        yield Observer(Probe.of(stage, model, network, name, needs.tensors, needs.views, providers), stage)
    release_pool()
