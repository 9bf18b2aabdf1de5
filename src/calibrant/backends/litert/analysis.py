"""Where the error of a quantized model comes from. Tensors are matched with the float model's by name.

A step's accumulated error is the one that the running model has there. Its own error is what remains when all earlier
steps are given the float model's values.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from calibrant.backends.litert.describe import describe
from calibrant.backends.litert.editing import LiteRtEditor
from calibrant.backends.litert.graph import FLOAT, Graph
from calibrant.backends.litert.rescalings import recorded_gains
from calibrant.backends.litert.session import LiteRtSession
from calibrant.backends.litert.stored import StoredModel
from calibrant.core.network.weighted import weighted_nodes
from calibrant.data import Batch
from calibrant.evaluate.analysis import MASK, Analysis, QuantizedTensor, Step
from calibrant.evaluate.metrics import Error
from calibrant.support.progress import track


def analyse(reference: StoredModel, quantized: StoredModel, batches: Sequence[Batch]) -> Analysis:
    """The errors of each step in the main subgraph of `quantized`, against `reference`."""
    exact = reference.schema.for_interpreter(reference.graph)
    rounded = quantized.graph
    for_interpreter = quantized.schema.for_interpreter
    originals = _originals(exact, rounded)
    steps = _steps(rounded, originals)
    grids = {name: grid for name in originals if (grid := rounded.tensors[name].grid)}
    tensors = {name: QuantizedTensor(originals[name], grid) for name, grid in grids.items()}
    gains = recorded_gains(rounded)

    float_session = LiteRtSession.keeping_all(exact, reference.name)
    whole = LiteRtSession.keeping_all(for_interpreter(rounded), quantized.name)
    apart = LiteRtSession.keeping_all(for_interpreter(_cut_apart(rounded, list(steps))), quantized.name)
    for batch in track(batches, "Finding each layer's error", len(batches)):
        origin = batch.record.origin
        for session in (float_session, whole, apart):
            session.reset()
        inputs = [batch.feed[name] for name in exact.main.inputs]
        float_session.invoke(inputs, origin)
        floats = float_session.fetch(originals.values())
        want = {name: floats[original] * gains.get(name, np.float32(1)) for name, original in originals.items()}
        for name, tensor in tensors.items():
            tensor.add(want[name])

        whole.invoke(inputs, origin)
        got = whole.fetch(steps)
        # Where the shapes differ, the name means another tensor in the float model.
        matching = [name for name in steps if want[name].shape == got[name].shape]
        apart.invoke([*inputs, *(want[name] if name in matching else got[name] for name in steps)], origin)
        alone = apart.fetch(matching)
        for name in matching:
            _add(steps[name].accumulated, want[name], got[name])
            _add(steps[name].own, want[name], alone[name])
    return Analysis(
        [step for step in steps.values() if step.accumulated.signal],
        list({tensor.name: tensor for tensor in reversed(tensors.values()) if tensor.stats.count}.values())[::-1],
        sum(batch.record.samples for batch in batches),
    )


def _originals(exact: Graph, rounded: Graph) -> dict[str, str]:
    """For each activation of the quantized model that the float one has too, its name there."""
    floats = _activations(exact)
    originals = {}
    for name in _activations(rounded):
        tensor = rounded.tensors[name]
        original = name if name in floats else name.removesuffix(f"_{tensor.type}")
        if original in floats and exact.tensors[original].type == FLOAT and (tensor.grid or tensor.type == FLOAT):
            originals[name] = original
    return originals


def _activations(graph: Graph) -> dict[str, None]:
    computed = (name for operator in graph.main.operators for name in operator.outputs if name)
    return dict.fromkeys([*graph.main.inputs, *computed])


def _steps(graph: Graph, originals: Mapping[str, str]) -> dict[str, Step]:
    """A step for each layer's output, and for each other operator that computes integers."""
    network = describe(graph)
    layers = {node.op.name for node in weighted_nodes(network)}
    steps = {}
    for op in network.ops:
        if op.scope != 0 or op.kind in ("QuantizeLinear", "DequantizeLinear"):
            continue
        reads = [originals[name] for name in op.inputs if name in originals and graph.tensors[name].grid]
        for name in op.outputs:
            if name in originals and (op.name in layers or graph.tensors[name].grid):
                steps[name] = Step(originals[name], op.name, op.kind.rpartition(".")[2], op.name in layers, reads)
    return steps


def _cut_apart(graph: Graph, tensors: Sequence[str]) -> Graph:
    """The graph with a further input for each of these tensors, which their consumers read instead."""
    editor = LiteRtEditor(graph)
    given = {}
    for name in tensors:
        tensor = graph.tensors[name]
        given[name] = editor.put(tensor.like(editor.fresh(f"{name}/given"), tensor.type, tensor.quantization))
    main = graph.main
    operators = [replace(op, inputs=tuple(given.get(name, name) for name in op.inputs)) for op in main.operators]
    cut = replace(main, inputs=(*main.inputs, *given.values()), operators=tuple(operators))
    return replace(graph, tensors=editor.tensors).starting_at(cut)


def _add(error: Error, want: np.ndarray, got: np.ndarray) -> None:
    has_masks = want.size > 0 and want.min() <= -MASK
    error.add(want, got, MASK if has_masks else np.inf)
