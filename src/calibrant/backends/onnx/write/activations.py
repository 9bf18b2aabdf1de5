"""Writes the quantizers on activations, with the operators that rescale a tensor around them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import replace_output
from calibrant.backends.onnx.write.qdq import QdqEditor
from calibrant.graph.planning.entries import ActivationPlan


@dataclass(frozen=True)
class QuantizedInput:
    """A tensor as one of its consumers gets it."""

    codes: ir.Value
    floats: ir.Value
    row_scales: ir.Value | None = None  # what the consumer's output must be multiplied by


QuantizedInputs = Mapping[tuple[str, str], QuantizedInput]  # by the names of the consumer and of the tensor


def write_activations(editor: QdqEditor, plans: Sequence[ActivationPlan]) -> QuantizedInputs:
    plans_by_tensor = defaultdict(list)
    for plan in plans:
        plans_by_tensor[plan.tensor].append(plan)
    inputs = {}
    for tensor, its_plans in plans_by_tensor.items():
        for consumer, given in _write_tensor(editor, tensor, its_plans).items():
            inputs[consumer, tensor] = given
    return inputs


def _write_tensor(editor: QdqEditor, name: str, plans: Sequence[ActivationPlan]) -> dict[str, QuantizedInput]:
    """What each consumer now reads. One with a quantizer of its own gets it after the one for all, as a conversion."""
    original = editor.values[name]
    uses = list(original.uses())
    home = original.graph
    assert home is not None
    common = next((plan for plan in plans if plan.consumers is None), None)

    @cache  # each graph gets its own DQ, since nothing fuses across graphs
    def through(plan: ActivationPlan, graph: ir.Graph) -> QuantizedInput:
        if common is not None and plan is not common:
            return _quantized(editor, graph, through(common, graph).floats, plan)
        if common is None or graph is home:
            return _quantized(editor, graph, original, plan)
        outer = through(common, home)  # the producer fuses only if one Q is all that reads it
        dequantize = outer.floats.producer()
        assert dequantize is not None
        return replace(outer, floats=editor.add(graph, "DequantizeLinear", dequantize.inputs, f"{name}_dequantized"))

    inputs = {}
    for consumer, index in uses:
        chosen = next((plan for plan in plans if consumer.name in (plan.consumers or ())), common)
        if chosen is not None and consumer.graph is not None:
            given = through(chosen, consumer.graph)
            consumer.replace_input_with(index, given.floats)
            inputs[str(consumer.name)] = given

    if common and original.is_graph_output() and original.producer() is not None:
        floats = through(common, home).floats
        original.name = editor.fresh(f"{name}_float")
        floats.name = name
        floats.type = original.type
        floats.shape = original.shape
        replace_output(original, floats)
    return inputs


def _quantized(editor: QdqEditor, graph: ir.Graph, value: ir.Value, plan: ActivationPlan) -> QuantizedInput:
    name = plan.tensor
    if plan.transform and not plan.restored:
        if plan.transform.shift is not None:
            shift = editor.constant(f"{name}_shift", -plan.transform.shift)
            value = editor.add(graph, "Add", [value, shift], f"{name}_shifted")
        gain = editor.constant(f"{name}_gain", plan.transform.gain)
        value = editor.add(graph, "Mul", [value, gain], f"{name}_scaled")

    row_scales = None
    if plan.row_floor is not None:
        row_scales = _row_scales(editor, graph, value, plan)
        value = editor.add(graph, "Div", [value, row_scales], f"{name}_per_row")
    if plan.grid is None:
        return QuantizedInput(value, value)

    parameters = editor.parameters(name, plan.grid)
    codes = editor.add(graph, "QuantizeLinear", [value, *parameters], f"{name}_quantized")
    floats = editor.add(graph, "DequantizeLinear", [codes, *parameters], f"{name}_dequantized")

    if plan.transform and plan.restored:
        gain = editor.constant(f"{name}_gain", 1 / plan.transform.gain)
        floats = editor.add(graph, "Mul", [floats, gain], f"{name}_restored")
        if plan.transform.shift is not None:
            shift = editor.constant(f"{name}_shift", plan.transform.shift)
            floats = editor.add(graph, "Add", [floats, shift], f"{name}_unshifted")
    return QuantizedInput(codes, floats, row_scales)


def _row_scales(editor: QdqEditor, graph: ir.Graph, value: ir.Value, plan: ActivationPlan) -> ir.Value:
    name = plan.tensor
    if plan.row_magnitudes:
        value = editor.add(graph, "Abs", [value], f"{name}_magnitudes")
    peaks = editor.row_maxima(graph, value, f"{name}_peaks")
    floor = editor.constant(f"{name}_floor", np.float32(plan.row_floor))
    return editor.add(graph, "Max", [peaks, floor], f"{name}_row_scale")
