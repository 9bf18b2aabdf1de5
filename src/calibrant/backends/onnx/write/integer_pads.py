"""Lets a Pad that only repeats values work on codes. ONNX Runtime would dequantize before it, and round again."""

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import Editor, all_nodes, is_op, is_stored, only_consumer, producer_of, stored


def pad_codes(editor: Editor) -> None:
    for pad in [node for node in all_nodes(editor.model) if is_op(node, "Pad")]:
        before = producer_of(pad, 0)
        after = only_consumer(pad.outputs[0])
        mode = pad.attributes.get_string("mode", "constant")
        if mode != "constant" and before and after and _keep_the_grid(before, after):
            # Its third input is a filler, which these modes do not use.
            settings = [None if index == 2 else value for index, value in enumerate(pad.inputs)][1:]
            padded = editor.add(pad, "Pad", [before.inputs[0], *settings], f"{pad.outputs[0].name}_codes", mode=mode)
            after.outputs[0].replace_all_uses_with(padded)


def _keep_the_grid(dequantize: ir.Node, quantize: ir.Node) -> bool:
    if not (is_op(dequantize, "DequantizeLinear") and is_op(quantize, "QuantizeLinear")):
        return False
    parameters = [*dequantize.inputs[1:], *quantize.inputs[1:]]
    if len(parameters) != 4 or not all(is_stored(value) and stored(value).size == 1 for value in parameters):
        return False
    scale, zero_point, new_scale, new_zero_point = (stored(value).numpy() for value in parameters)
    is_a_byte = zero_point.dtype == new_zero_point.dtype and zero_point.dtype in (np.uint8, np.int8)
    return is_a_byte and scale == new_scale and zero_point == new_zero_point
