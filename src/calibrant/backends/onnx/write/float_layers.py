"""Keeps a layer that was left in float from being quantized when ONNX Runtime's QNN provider loads the model."""

from calibrant.backends.onnx.edit import Editor, all_nodes, input_at, is_op, is_stored_float, producer_of, set_input
from calibrant.core.network.operators import WEIGHTED


def shield_float_layers(editor: Editor) -> None:
    """The optimizer rounds the weight of any layer between DQ and Q, with one scale. Max(x, x) hides the DQ from it.

    A Sum of one input, which does that for the CPU provider, would not run on the HTP.
    """
    for node in list(all_nodes(editor.model)):
        has_float_weight = is_op(node, *WEIGHTED) and is_stored_float(input_at(node, 1))
        if has_float_weight and is_op(producer_of(node, 0), "DequantizeLinear"):
            given = node.inputs[0]
            set_input(node, 0, editor.add(node, "Max", [given, given], f"{node.name}_float_input"))
