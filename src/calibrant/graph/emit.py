"""Writes a plan into the graph."""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant.graph.attention import streamline_attention
from calibrant.graph.edit import all_nodes, all_values, is_op, replace_output, set_input, stored
from calibrant.graph.emit_layers import LayerWriter
from calibrant.graph.normalize import at_opset
from calibrant.graph.prepare import Prepared
from calibrant.graph.qdq import QdqEditor, QuantizedInput
from calibrant.graph.rescalings import record_rescalings
from calibrant.planning.layers import find_layers
from calibrant.planning.plan import ActivationPlan, Plan
from calibrant.planning.targets import ONNXRUNTIME, Target

_BLOCKED_OPSET = 21


def emit(prepared: Prepared, plan: Plan, target: Target) -> ir.Model:
    if plan.fingerprint != prepared.network.fingerprint:
        raise CalibrantError(f"The plan was made for another model than {prepared.source.name}. Quantize it with data.")
    editor = QdqEditor(at_opset(prepared.model.clone(), _opset(plan)))
    for constant in plan.constants:
        node = editor.nodes[constant.op]
        old = node.inputs[constant.index]
        assert old is not None
        values = stored(old).numpy() if constant.values is None else constant.values.astype(np.float32)
        if constant.grid:
            set_input(node, constant.index, editor.stored_on(node, str(old.name), values, constant.grid))
        else:
            set_input(node, constant.index, editor.constant(f"{old.name}_rescaled", values))
    by_tensor = defaultdict(list)
    for activation in plan.activations:
        by_tensor[activation.tensor].append(activation)
    inputs: dict[tuple[str, str], QuantizedInput] = {}
    for name, activations in by_tensor.items():
        _quantize_tensor(editor, target, name, activations, inputs)
    writer = LayerWriter(editor, prepared.network, target)
    layers = {layer.name: layer for layer in find_layers(prepared.network)}
    for entry in plan.layers:
        if layer := layers.get(entry.name):
            writer.write(layer, entry, inputs.get((layer.name, layer.input)))
    for table in plan.tables:
        writer.write_table(table)
    if target is ONNXRUNTIME:
        streamline_attention(editor)
    editor.finish()
    record_rescalings(editor.model, plan.rescalings)
    _drop_exporter_notes(editor.model)
    return editor.model


def _opset(plan: Plan) -> int:
    schemes = [entry.grid.scheme for entry in (*plan.layers, *plan.activations, *plan.constants) if entry.grid]  # type: ignore[attr-defined]
    return max((_BLOCKED_OPSET if s.granularity == "block" else s.format.opset for s in schemes), default=0)


def _quantize_tensor(
    editor: QdqEditor,
    target: Target,
    name: str,
    plans: list[ActivationPlan],
    inputs: dict[tuple[str, str], QuantizedInput],
) -> None:
    """Readers with a quantizer of their own get it after the one for all, as a conversion."""
    original = editor.values[name]
    uses, home = list(original.uses()), original.graph
    assert home is not None
    common = next((plan for plan in plans if plan.readers is None), None)

    @cache  # each graph gets its own DQ, since nothing fuses across graphs
    def through(plan: ActivationPlan, graph: ir.Graph) -> QuantizedInput:
        if common is None:
            return editor.activation(graph, original, plan)
        if plan is not common:
            return editor.activation(graph, through(common, graph).floats, plan)
        if graph is home:
            return editor.activation(graph, original, plan)
        outer = through(plan, home)  # the producer fuses only if one Q is all that reads it
        dequantize = outer.floats.producer()
        assert dequantize is not None
        return outer._replace(floats=editor.add(graph, "DequantizeLinear", dequantize.inputs, f"{name}_dequantized"))

    for reader, index in uses:
        plan = next((plan for plan in plans if reader.name in (plan.readers or ())), common)
        if plan is not None and reader.graph is not None:
            given = inputs[str(reader.name), name] = through(plan, reader.graph)
            measures = is_op(reader, "Shape", "Size") and target is ONNXRUNTIME
            reader.replace_input_with(index, given.codes if measures else given.floats)
    if common and original.is_graph_output() and original.producer() is not None:
        floats = through(common, home).floats
        original.name = editor.fresh(f"{name}_float")
        floats.name, floats.type, floats.shape = name, original.type, original.shape
        replace_output(original, floats)


def _drop_exporter_notes(model: ir.Model) -> None:
    """Stack traces and the like can outweigh the weights of a small model."""
    items: list[Any] = [*all_nodes(model), *(value for graph in model.graphs() for value in all_values(graph))]
    for item in (*items, model.graph):
        for key in [key for key in item.metadata_props if key.startswith(("pkg.", "namespace"))]:
            del item.metadata_props[key]
