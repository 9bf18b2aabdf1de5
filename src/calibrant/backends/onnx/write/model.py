"""Writes a whole plan into a copy of the graph."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import all_nodes, all_values, is_stored, set_input, stored
from calibrant.backends.onnx.normalize import at_opset
from calibrant.backends.onnx.rescalings import record_rescalings
from calibrant.backends.onnx.write.activations import write_activations
from calibrant.backends.onnx.write.attention import streamline_attention
from calibrant.backends.onnx.write.early import quantize_early
from calibrant.backends.onnx.write.float_layers import shield_float_layers
from calibrant.backends.onnx.write.integer_pads import pad_codes
from calibrant.backends.onnx.write.layers import LayerWriter
from calibrant.backends.onnx.write.ort_fusion import OrtLayerWriter
from calibrant.backends.onnx.write.qdq import QdqEditor
from calibrant.core.network.graph import Network
from calibrant.core.network.layers import find_layers
from calibrant.core.numerics import Scheme
from calibrant.graph.planning.entries import ConstantPlan
from calibrant.graph.planning.plan import Plan, schemes_in
from calibrant.graph.planning.target import Target
from calibrant.support.files import without_folders

_OPSET_WITH_BLOCKS = 21

# Those of an `Adaptation` that apply to the quantized model. The others came before it was observed.
LATE_REWRITES = {
    "float layers": shield_float_layers,
    "attention": streamline_attention,
    "early quantizers": quantize_early,
}


def write_plan(model: ir.Model, network: Network, plan: Plan, target: Target) -> ir.Model:
    """The quantized model. `network` describes `model`, which is left as it is."""
    editor = QdqEditor(at_opset(model.clone(), _lowest_opset(schemes_in(plan))))
    for constant in plan.constants:
        _write_constant(editor, constant, target)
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
    if target.runs_on_onnxruntime:
        pad_codes(editor)
    for name in plan.adaptation.rewrites:
        if name in LATE_REWRITES:
            LATE_REWRITES[name](editor)

    editor.finish()
    record_rescalings(editor.model, plan.rescalings)
    _drop_exporter_notes(editor.model)
    _drop_folders(editor.model)
    if target.runs_on_onnxruntime:
        _drop_inner_shapes(editor.model)
    return editor.model


def _lowest_opset(schemes: Iterable[Scheme]) -> int:
    opset = 0
    for scheme in schemes:
        opset = max(opset, scheme.format.opset)
        if scheme.granularity == "block":
            opset = max(opset, _OPSET_WITH_BLOCKS)
    return opset


def _write_constant(editor: QdqEditor, plan: ConstantPlan, target: Target) -> None:
    node = editor.nodes[plan.op]
    old = node.inputs[plan.index]
    assert old is not None
    if node.op_type == "GroupNormalization" and is_stored(old):
        plan = _for_each_channel(plan, stored(old).size)
    if plan.grid and plan.codes is not None and node.op_type in target.stored_only:
        codes = editor.codes(f"{old.name}_quantized", plan.codes, plan.grid.scheme.format)
        new = editor.foldable(node, str(old.name), codes, plan.grid)
    elif plan.grid and plan.codes is not None:
        new = editor.quantized_constant(node, str(old.name), plan.codes, plan.grid)
    else:
        new = editor.constant(f"{old.name}_rescaled", np.asarray(plan.values, np.float32))
    set_input(node, plan.index, new)


def _for_each_channel(plan: ConstantPlan, channels: int) -> ConstantPlan:
    """The plan was made before the opset was raised, when that operator took a value for each group."""

    def repeated(array: np.ndarray | None) -> np.ndarray | None:
        return None if array is None else array.repeat(channels // array.size)

    return replace(plan, values=repeated(plan.values), codes=repeated(plan.codes))


def _drop_exporter_notes(model: ir.Model) -> None:
    """Stack traces and the like can outweigh the weights of a small model."""
    annotated: list[Any] = [model.graph, *all_nodes(model)]
    for graph in model.graphs():
        annotated += all_values(graph)
    for item in annotated:
        for key in list(item.metadata_props):
            if key.startswith(("pkg.", "namespace")):
                del item.metadata_props[key]


def _drop_folders(model: ir.Model) -> None:
    """Exporters note where the data and the weights lay, as Ultralytics does in its description."""
    model.doc_string = model.doc_string and without_folders(model.doc_string)
    for key, text in model.metadata_props.items():
        if not key.startswith("calibrant."):  # ours name tensors, which may look like paths
            model.metadata_props[key] = without_folders(text)


def _drop_inner_shapes(model: ir.Model) -> None:
    """They can outweigh the weights of a small model too. ONNX Runtime infers them again.

    What it cannot infer matters only to the fusions around MatMul, so a model that has one keeps them.
    """
    if any(node.op_type == "MatMul" or node.domain for node in all_nodes(model)):
        return
    for value in all_values(model.graph):
        if not (value.is_graph_input() or value.is_graph_output()):
            value.shape = None
            value.type = None
