"""Rewrites what only some of LiteRT's runtimes compute correctly, into forms that all of them do."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from calibrant.backends.litert.editing import LiteRtEditor
from calibrant.backends.litert.fusing import fused
from calibrant.backends.litert.graph import Graph, Operator, Options, Quantization, Subgraph, Tensor
from calibrant.backends.litert.layouts import CLIPS, UNSCALED, WEIGHT_INDEX, WEIGHT_LAYOUTS, file_position
from calibrant.backends.litert.write.forms import same_form
from calibrant.core.network.layers import BIAS_INDEX

_LARGEST_INNER_BIAS = 1e4  # a GPU computes in float16, which ends at 65,504


def portable(graph: Graph) -> Graph:
    """The rewritten graph. Activation functions are fused midway: into the new MULs, and before clips are replaced."""
    graph = fused(_with_one_scale_in_each_dequantize(graph), also_separate_ones=True)
    return _with_factors_of_one_type(_without_missing_clips(graph))


def _with_one_scale_in_each_dequantize(graph: Graph) -> Graph:
    """TFLite Micro's DEQUANTIZE silently takes the first scale for all channels.

    So a float layer gets its weight on one scale, and a MUL gives each channel of its output the rest of its own.
    """
    editor = LiteRtEditor(graph)

    def build(subgraph: Subgraph) -> None:
        gains: dict[str, np.ndarray] = {}  # by dequantized weight
        for operator in subgraph.operators:
            codes = graph.tensors[operator.inputs[0]] if operator.code == "DEQUANTIZE" else None
            if codes and codes.quantization and _scales_output_channels(subgraph, operator, codes.quantization):
                scales = codes.quantization.scale
                common = np.median(scales, keepdims=True)
                gains[operator.outputs[0]] = scales / common
                on_one_scale = Quantization(common, np.zeros(1, np.int64))
                shared = replace(codes, name=f"{codes.name}{UNSCALED}", quantization=on_one_scale)
                editor.append(operator.with_input(0, editor.put(shared)))
            elif operator.input(WEIGHT_INDEX) in gains:
                _append_with_gain(editor, operator, gains[operator.inputs[WEIGHT_INDEX]])
            else:
                editor.append(operator)

    return editor.rebuilt(build)


def _scales_output_channels(subgraph: Subgraph, dequantize: Operator, quantization: Quantization) -> bool:
    """Whether it gives only layers their weight, with a scale for each output and no zero point.

    Calibrant's own do. One that the model came with may not, and then stays as it is.
    """
    (floats,) = dequantize.outputs
    if quantization.scale.size < 2 or quantization.zero_point.any() or floats in subgraph.outputs:
        return False
    return all(
        operator.code in WEIGHT_LAYOUTS
        and WEIGHT_LAYOUTS[operator.code].output_axis == quantization.axis
        and position == WEIGHT_INDEX
        for operator in subgraph.operators
        for position, name in enumerate(operator.inputs)
        if name == floats
    )


def _append_with_gain(editor: LiteRtEditor, layer: Operator, gain: np.ndarray) -> None:
    output = editor.tensors[layer.outputs[0]]
    position = file_position(layer, BIAS_INDEX)
    bias = editor.tensors.get(layer.input(position))
    added_later = None
    if bias:
        inner = bias.values() / gain if bias.is_dense else None
        if inner is None or np.abs(inner).max() > _LARGEST_INNER_BIAS:
            added_later = bias
            inner = np.zeros_like(gain)
        layer = layer.with_input(position, editor.constant(bias.name.partition(";")[0], inner))

    unscaled = editor.put(output.like(editor.fresh(f"{output.name}{UNSCALED}")))
    editor.append(replace(layer, outputs=(unscaled,)))
    scaled = output.like(editor.fresh(f"{output.name}/scaled")) if added_later else output
    editor.compute("MUL", [unscaled, editor.constant("gain", gain)], scaled, Options("MulOptions"))
    if added_later:
        editor.compute("ADD", [scaled.name, added_later.name], output, Options("AddOptions"))


def _without_missing_clips(graph: Graph) -> Graph:
    editor = LiteRtEditor(graph)

    def build(subgraph: Subgraph) -> None:
        for operator in subgraph.operators:
            if operator.code in CLIPS and _lacks_a_kernel(graph, operator):
                _append_as_bounds(editor, operator)
            else:
                editor.append(operator)

    return editor.rebuilt(build)


def _lacks_a_kernel(graph: Graph, clip: Operator) -> bool:
    given = graph.tensors[clip.inputs[0]]
    if clip.code == "RELU6":  # TFLite Micro's silently keeps its input's grid
        return not same_form(given.grid, graph.tensors[clip.outputs[0]].grid)
    # No runtime has the other two in int16, and TFLite Micro knows them only as options of other operators.
    return clip.was_fused or given.type == "int16"


def _append_as_bounds(editor: LiteRtEditor, clip: Operator) -> None:
    """MAXIMUM and MINIMUM cannot rescale, so they work on the output's grid."""
    given = editor.tensors[clip.inputs[0]]
    output = editor.tensors[clip.outputs[0]]

    def step(suffix: str) -> Tensor:
        return output.like(editor.fresh(f"{output.name}/{suffix}"), output.type, output.quantization)

    def bound(value: float) -> str:
        values = np.array([value], np.float32)
        stored = output.grid.quantize(values).astype(output.type) if output.grid else values
        return editor.constant("bound", stored, output.quantization)

    source = given.name
    if not same_form(given.grid, output.grid):
        source = editor.compute("QUANTIZE", [source], step("unclipped"))
    low, high = CLIPS[clip.code]
    raised = editor.compute("MAXIMUM", [source, bound(low)], step("raised"))
    editor.compute("MINIMUM", [raised, bound(high)], output)


def _with_factors_of_one_type(graph: Graph) -> Graph:
    """TFLite Micro's BATCH_MATMUL does not multiply int16 by int8, so such a weight's codes are stored wider."""
    editor = LiteRtEditor(graph)

    def build(subgraph: Subgraph) -> None:
        for operator in subgraph.operators:
            if operator.code == "BATCH_MATMUL":
                given, weight = (graph.tensors[name] for name in operator.inputs)
                if (given.type, weight.type) == ("int16", "int8") and weight.is_dense:
                    wider = editor.constant(weight.name, weight.values().astype(np.int16), weight.quantization)
                    operator = operator.with_input(WEIGHT_INDEX, wider)
            editor.append(operator)

    return editor.rebuilt(build)
