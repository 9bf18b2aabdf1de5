"""Moves quantizers towards the convolutions that make their tensors, so that those write bytes rather than floats.

MaxPool, nearest Resize and Concat only select values. With a positive gain g for each channel, and a quantizer Q:

    Q(g * select(x)) = select(Q(g * x))

The result is the same to the bit. OpenVINO fuses the gain and Q into the convolution, and selects among integers.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import Editor, is_op, is_stored, only_consumer, producer_of, stored
from calibrant.core.network.operators import QDQ


class _Quantizer(NamedTuple):
    parameters: list[ir.Value | None]  # the scale and zero point
    gain: np.ndarray | None  # shaped (channels, 1, ...)


def quantize_early(editor: Editor) -> None:
    editor.finish()  # a node that nothing reads any more would count as a consumer
    for quantize in [node for node in editor.model.graph if is_op(node, "QuantizeLinear")]:
        parameters = list(quantize.inputs[1:])
        tensor = quantize.inputs[0]
        dequantize = only_consumer(quantize.outputs[0])
        has_one_scale = all(is_stored(value) and stored(value).size == 1 for value in parameters)
        if tensor is None or not has_one_scale or dequantize is None or not _undoes(dequantize, parameters):
            continue
        gain = _gain_before(quantize)
        scaling = tensor.producer()
        selected = scaling.inputs[0] if scaling and gain is not None else tensor
        if selected is not None and _is_selected_for_one_consumer(selected):
            _move_into(editor, selected, _Quantizer(parameters, gain))
            dequantize.outputs[0].replace_all_uses_with(selected)


def _undoes(dequantize: ir.Node, parameters: list[ir.Value | None]) -> bool:
    is_its_pair = is_op(dequantize, "DequantizeLinear") and list(dequantize.inputs[1:]) == parameters
    return is_its_pair and not dequantize.outputs[0].is_graph_output()


def _gain_before(quantize: ir.Node) -> np.ndarray | None:
    """The factors of a Mul that scales each channel for this quantizer alone."""
    scaling = producer_of(quantize, 0)
    if scaling is None or not is_op(scaling, "Mul") or not only_consumer(scaling.outputs[0]):
        return None
    tensor, constant = scaling.inputs
    if tensor is None or tensor.shape is None or len(tensor.shape) < 3 or not is_stored(constant):
        return None
    gain = stored(constant).numpy()
    is_per_channel = gain.shape == (tensor.shape[1],) + (1,) * (len(tensor.shape) - 2)
    return gain if is_per_channel and (gain > 0).all() else None


def _is_selected_for_one_consumer(tensor: ir.Value) -> bool:
    node = tensor.producer()
    if node is None or only_consumer(tensor) is None or len(node.outputs) != 1:
        return False
    if is_op(node, "Concat"):
        sizes_are_known = all(_channels(part) and not is_stored(part) for part in node.inputs)
        return node.attributes.get_int("axis") == 1 and sizes_are_known
    if is_op(node, "Resize"):
        picks_nearest = node.attributes.get_string("mode", "nearest") == "nearest"
        fills_in = node.attributes.get_string("coordinate_transformation_mode", "") == "tf_crop_and_resize"
        return picks_nearest and not fills_in and _channels(tensor) == _channels(node.inputs[0])
    return is_op(node, "MaxPool")


def _channels(tensor: ir.Value | None) -> int | None:
    while tensor is not None and tensor.shape is None and is_op(producer := tensor.producer(), *QDQ):
        assert producer is not None
        tensor = producer.inputs[0]
    size = tensor.shape[1] if tensor is not None and tensor.shape is not None and len(tensor.shape) > 2 else None
    return size if isinstance(size, int) and size > 0 else None


def _move_into(editor: Editor, selected: ir.Value, quantizer: _Quantizer) -> None:
    """Scale and quantize the inputs of the node that selects this tensor, or their inputs in turn."""
    node = selected.producer()
    assert node is not None
    if quantizer.gain is not None:  # it no longer holds the values of the float model's tensor
        selected.name = editor.fresh(f"{selected.name}_scaled")
    start = 0
    for index, part in enumerate(node.inputs if is_op(node, "Concat") else node.inputs[:1]):
        assert part is not None
        its_own = quantizer
        if quantizer.gain is not None and is_op(node, "Concat"):
            stop = start + (_channels(part) or 0)
            its_own = quantizer._replace(gain=quantizer.gain[start:stop])
            start = stop
        if _is_selected_for_one_consumer(part):
            _move_into(editor, part, its_own)
        else:
            node.replace_input_with(index, _rounded(editor, node, part, its_own))


def _rounded(editor: Editor, consumer: ir.Node, tensor: ir.Value, quantizer: _Quantizer) -> ir.Value:
    name = f"{tensor.name}_early"
    if quantizer.gain is not None:
        tensor = editor.add(
            consumer, "Mul", [tensor, editor.constant(f"{name}_gain", quantizer.gain)], f"{name}_scaled"
        )
    codes = editor.add(consumer, "QuantizeLinear", [tensor, *quantizer.parameters], f"{name}_quantized")
    return editor.add(consumer, "DequantizeLinear", [codes, *quantizer.parameters], f"{name}_dequantized")
