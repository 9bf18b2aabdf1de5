"""Cuts a model into the blocks of the walk: each ends just before the layers that read one tensor."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from calibrant.backends.model import Live
from calibrant.backends.onnx.save import Stage, staging
from calibrant.backends.onnx.segments import Segment, split
from calibrant.backends.onnx.session import Providers, Session, release_pool
from calibrant.data import Batch
from calibrant.network.layers import Layer


@dataclass(frozen=True)
class _Runner:
    session: Session | None
    inputs: Sequence[str]
    float_weights: Mapping[str, np.ndarray]
    rounded_weights: Mapping[str, np.ndarray]

    def run_float(self, live: Live, batch: Batch) -> Live:
        return self._run(live, batch, self.float_weights)

    def run_rounded(self, live: Live, batch: Batch) -> Live:
        return self._run(live, batch, self.rounded_weights)

    def _run(self, live: Live, batch: Batch, weights: Mapping[str, np.ndarray]) -> Live:
        if self.session is None:
            return {}
        feed = {name: weights[name] if name in weights else live[name] for name in self.inputs}
        return self.session.run(feed, batch.record.origin)


@dataclass(frozen=True)
class _Block:
    segment: Segment | None
    next_layers: Sequence[Layer]
    kept: Collection[str]
    layers: Mapping[str, Layer]
    waiting: dict[str, np.ndarray]
    name: str
    stage: Stage
    providers: Providers

    @contextmanager
    def load(self, rounded: Mapping[str, np.ndarray]) -> Iterator[_Runner]:
        self.waiting.update(rounded)
        if self.segment is None or not self.segment.outputs:
            yield _Runner(None, (), {}, {})
            return
        used = [layer for layer in self.layers.values() if layer.weight_name in self.segment.inputs]
        session = Session.of(
            self.segment.model, self.name, self.stage, providers=self.providers, level="none", threads=1, pooled=True
        )
        yield _Runner(
            session,
            self.segment.inputs,
            {layer.weight_name: np.ascontiguousarray(layer.weight.read()) for layer in used},
            {layer.weight_name: np.ascontiguousarray(layer.stored(self.waiting.pop(layer.name))) for layer in used},
        )


def cut_into_blocks(model: ir.Model, layers: Sequence[Layer], name: str, providers: Providers) -> Iterator[_Block]:
    groups: dict[str, list[Layer]] = {}
    for layer in layers:
        groups.setdefault(layer.input, []).append(layer)
    by_name = {layer.name: layer for layer in layers}
    waiting: dict[str, np.ndarray] = {}
    with staging() as stage:
        skeleton = stage.skeleton(model)
        graph = skeleton.graph
        weights = {layer.weight_name for layer in layers}
        for index in reversed(range(len(graph.initializer))):
            if (tensor := graph.initializer[index]).name in weights:
                graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
                del graph.initializer[index]
        firsts = {group[0].name: group for group in groups.values()}
        cuts = {index for index, node in enumerate(graph.node) if node.name in firsts}
        previous = None
        for segment in split(skeleton, cuts, ()):
            if group := firsts.pop(segment.model.graph.node[0].name, None):
                kept = previous.kept if previous else [given.name for given in graph.input]
                yield _Block(previous, group, kept, by_name, waiting, name, stage, providers)
            if any(node.name in firsts for node in segment.model.graph.node):
                break
            previous = segment
    release_pool()
