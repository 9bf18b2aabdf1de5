"""Runs the float model over batches and feeds the tapped tensors to their statistics."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain

import onnx_ir as ir

from calibrant.data import Batch
from calibrant.graph.save import Stage
from calibrant.graph.segments import Segment, even_cuts, split
from calibrant.graph.taps import Tap, add_taps
from calibrant.planning.layers import find_layers
from calibrant.planning.network import Network
from calibrant.runtime.chain import Chain
from calibrant.runtime.session import Level, Providers
from calibrant.stats import Statistics, View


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
        self._chain = Chain(probe.segments, probe.name, stage, providers=probe.providers, level=probe.level, threads=1)
        self.unfinished: set[int] = set()  # batches that are half counted
        self._taps = probe.taps
        self._views = defaultdict(list)
        for view in probe.views:
            self._views[view.tensor].append(view)

    def observe(self, batch: Batch, stats: Statistics) -> None:
        self.unfinished.add(batch.record.position)
        for fetched in chain([dict(batch.feed)], self._chain.run(batch.feed, batch.record.origin)):
            for tap in self._taps:
                if tap.values in fetched:
                    stats._observe(batch.record, tap.tensor, tap.calls(fetched), self._views.get(tap.tensor, ()))
            del fetched
        stats._batches.append(batch.record)
        self.unfinished.discard(batch.record.position)

    def observe_all(self, batches: Iterable[Batch], stats: Statistics, threads: int) -> None:
        running: deque[Future[None]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            try:
                for batch in batches:
                    running.append(pool.submit(self.observe, batch, stats))
                    if len(running) > threads:
                        running.popleft().result()
                for future in running:
                    future.result()
            finally:
                pool.shutdown(cancel_futures=True)
