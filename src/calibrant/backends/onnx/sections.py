"""Cuts a model into the sections of the walk: each ends just before the layers that read one tensor.

The layers' weights become inputs, so that one session serves both the float and the rounded model.

A cut can lie inside the branch of an If, whose nodes then run only for the batches that take it. None can lie inside
a loop. There a section ends before the loop, and previews it: it runs the loop only for the input of the next layers.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import Editor, is_op
from calibrant.backends.onnx.runtime_types import add_runtime_types
from calibrant.backends.onnx.segments import Cutter, Segment
from calibrant.backends.onnx.session import Providers, Session, release_pool
from calibrant.backends.onnx.taps import Tap, tap_subgraphs
from calibrant.backends.onnx.unrolling import Condition, are_met, nodes_within, unrolled
from calibrant.core.network.layers import Layer
from calibrant.data import Batch
from calibrant.flow.spill import Live


@dataclass(frozen=True)
class _Part:
    """A segment of a section, with the conditions under which it runs."""

    segment: Segment
    conditions: Sequence[Condition]
    preview: Tap | None = None  # if set, the part gives only this tensor


class _Weights:
    """The weights of the walked layers, by the names of the inputs that take them."""

    def __init__(self, layers: Mapping[str, Layer]) -> None:
        self._layers = layers
        self._rounded: dict[str, np.ndarray] = {}  # matrices by layer name, until the layer has run

    def add_rounded(self, matrices: Mapping[str, np.ndarray]) -> None:
        self._rounded.update(matrices)

    def feeds(self, part: _Part) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The float and the rounded weights that a part reads. A layer that is not solved yet stays float."""
        exact = {}
        rounded = {}
        for name in part.segment.inputs:
            if (layer := self._layers.get(name)) is None:
                continue
            exact[name] = np.ascontiguousarray(layer.weight.read())
            matrix = self._rounded.get(layer.name) if part.preview else self._rounded.pop(layer.name, None)
            rounded[name] = exact[name] if matrix is None else np.ascontiguousarray(layer.stored(matrix))
        return exact, rounded


@dataclass(frozen=True)
class _Runner:
    sessions: Sequence[tuple[_Part, Session]]
    float_weights: Mapping[str, np.ndarray]
    rounded_weights: Mapping[str, np.ndarray]

    def run_float(self, live: Live, batch: Batch) -> Live:
        return self._run(live, batch, self.float_weights)

    def run_rounded(self, live: Live, batch: Batch) -> Live:
        return self._run(live, batch, self.rounded_weights)

    def _run(self, live: Live, batch: Batch, weights: Mapping[str, np.ndarray]) -> Live:
        added: dict[str, Any] = {}
        known: Live = ChainMap(added, weights, live)  # type: ignore[arg-type]
        for part, session in self.sessions:
            if not are_met(part.conditions, known):
                continue
            fetched = session.run({name: known[name] for name in part.segment.inputs}, batch.record.origin)
            if part.preview is None:
                added |= fetched
            elif calls := part.preview.calls(fetched):
                added[part.preview.tensor] = np.concatenate([call.reshape(-1, call.shape[-1]) for call in calls])
        return added


@dataclass(frozen=True)
class _OnnxSection:
    parts: Sequence[_Part]
    next_layers: Sequence[Layer]
    kept: Collection[str]
    weights: _Weights
    model_name: str
    providers: Providers

    @contextmanager
    def load(self, rounded: Mapping[str, np.ndarray]) -> Iterator[_Runner]:
        self.weights.add_rounded(rounded)
        float_weights: dict[str, np.ndarray] = {}
        rounded_weights: dict[str, np.ndarray] = {}
        for part in self.parts:
            part_float, part_rounded = self.weights.feeds(part)
            float_weights |= part_float
            rounded_weights |= part_rounded
        yield _Runner([(part, self._session(part)) for part in self.parts], float_weights, rounded_weights)

    def _session(self, part: _Part) -> Session:
        model = part.segment.model
        return Session.of(model, self.model_name, providers=self.providers, level="none", threads=1, pooled=True)


class _Layout:
    """A model as one row of nodes, with a tap on each layer input that lies inside a loop."""

    def __init__(self, editor: Editor, layers: Sequence[Layer]) -> None:
        names = {layer.name for layer in layers}
        inputs = {layer.input for layer in layers}
        self._taps = {tap.tensor: tap for tap in _tap_loops(editor, editor.model.graph, inputs)}
        row = list(unrolled(editor, editor.model.graph, names))
        self._conditions = [guarded.conditions for guarded in row]
        self._tested = frozenset(condition.tensor for conditions in self._conditions for condition in conditions)
        self._cutter = Cutter(editor.model, [guarded.node for guarded in row])
        self.position = {node.name: index for index, guarded in enumerate(row) for node in nodes_within(guarded.node)}

    def live_at(self, cut: int) -> frozenset[str]:
        return self._cutter.live_at(cut) | self._tested

    def parts(self, start: int, stop: int) -> Iterator[_Part]:
        """The nodes between two cuts, in runs that have the same conditions."""
        for conditions, run in groupby(range(start, stop), self._conditions.__getitem__):
            positions = list(run)
            segment = self._cutter.segment(positions[0], positions[-1] + 1, self._tested)
            if segment.outputs:
                yield _Part(segment, conditions)

    def previews(self, layer: Layer) -> Iterator[_Part]:
        """The loop that computes the layer's input, if one does, with the nodes that finish its tap."""
        if tap := self._taps.get(layer.input):
            start = self.position[layer.name]
            nodes = enumerate(self._cutter.nodes)
            last = max(index for index, node in nodes if any(value.name in tap.outputs for value in node.outputs))
            yield _Part(self._cutter.segment(start, last + 1, tap.outputs), self._conditions[start], tap)


def cut_into_sections(
    model: ir.Model, layers: Sequence[Layer], name: str, providers: Providers
) -> Iterator[_OnnxSection]:
    """The sections that lead to each of these linear layers of a prepared model, in running order."""
    model = model.clone()
    add_runtime_types(model)
    editor = Editor(model)
    weights = _Weights({_weight_as_input(editor, layer): layer for layer in layers})
    layout = _Layout(editor, layers)

    groups: dict[str, list[Layer]] = {}
    for layer in sorted(layers, key=lambda layer: layout.position[layer.name]):
        groups.setdefault(layer.input, []).append(layer)
    start = 0
    for tensor, group in groups.items():
        cut = layout.position[group[0].name]
        parts = [*layout.parts(start, cut), *layout.previews(group[0])]
        yield _OnnxSection(parts, group, layout.live_at(cut) | {tensor}, weights, name, providers)
        start = cut
    release_pool()


def _weight_as_input(editor: Editor, layer: Layer) -> str:
    """Give the layer an input of its own, since layers that share a weight are rounded apart. Returns its name."""
    weight = ir.val(editor.fresh(f"{layer.name}^weight"), ir.DataType.FLOAT, layer.weight.shape)
    editor.model.graph.inputs.append(weight)
    editor.nodes[layer.name].replace_input_with(layer.weight_index, weight)
    return str(weight.name)


def _tap_loops(editor: Editor, graph: ir.Graph, tensors: Collection[str]) -> Iterator[Tap]:
    for node in list(graph):
        if is_op(node, "If"):
            for attribute in ("then_branch", "else_branch"):
                yield from _tap_loops(editor, node.attributes[attribute].as_graph(), tensors)
        else:
            yield from tap_subgraphs(editor, node, tensors)
