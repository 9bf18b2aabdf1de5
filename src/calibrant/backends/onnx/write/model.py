"""Writes a whole plan into a copy of the graph."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import all_nodes, all_values, set_input
from calibrant.backends.onnx.normalize import at_opset
from calibrant.backends.onnx.rescalings import record_rescalings
from calibrant.backends.onnx.write.activations import write_activations
from calibrant.backends.onnx.write.layers import LayerWriter
from calibrant.backends.onnx.write.ort_fusion import OrtLayerWriter
from calibrant.backends.onnx.write.qdq import QdqEditor
from calibrant.network.graph import Network
from calibrant.network.layers import find_layers
from calibrant.numerics import Scheme
from calibrant.planning.entries import ConstantPlan
from calibrant.planning.plan import Plan, schemes_in
from calibrant.planning.target import Target

_OPSET_WITH_BLOCKS = 21


def write_plan(model: ir.Model, network: Network, plan: Plan, target: Target) -> ir.Model:
    """The quantized model. `network` describes `model`, which is left as it is."""
    editor = QdqEditor(at_opset(model.clone(), _lowest_opset(schemes_in(plan))))
    for constant in plan.constants:
        _write_constant(editor, constant)
    inputs = write_activations(editor, plan.activations)

    writer_class = OrtLayerWriter if target.runs_on_onnxruntime else LayerWriter
    writer = writer_class(editor, network, inputs)
    layers = {layer.name: layer for layer in find_layers(network)}
    for entry in plan.layers:
        if entry.name in layers:
            writer.write_layer(layers[entry.name], entry)
    for table in plan.tables:
        writer.write_table(table)
    writer.finish()

    editor.finish()
    record_rescalings(editor.model, plan.rescalings)
    _drop_exporter_notes(editor.model)
    return editor.model


def _lowest_opset(schemes: Iterable[Scheme]) -> int:
    opset = 0
    for scheme in schemes:
        opset = max(opset, scheme.format.opset)
        if scheme.granularity == "block":
            opset = max(opset, _OPSET_WITH_BLOCKS)
    return opset


def _write_constant(editor: QdqEditor, plan: ConstantPlan) -> None:
    node = editor.nodes[plan.op]
    old = node.inputs[plan.index]
    assert old is not None
    if plan.grid:
        assert plan.codes is not None
        new = editor.quantized_constant(node, str(old.name), plan.codes, plan.grid)
    else:
        new = editor.constant(f"{old.name}_rescaled", np.asarray(plan.values, np.float32))
    set_input(node, plan.index, new)


def _drop_exporter_notes(model: ir.Model) -> None:
    """Stack traces and the like can outweigh the weights of a small model."""
    annotated: list[Any] = [model.graph, *all_nodes(model)]
    for graph in model.graphs():
        annotated += all_values(graph)
    for item in annotated:
        for key in list(item.metadata_props):
            if key.startswith(("pkg.", "namespace")):
                del item.metadata_props[key]
