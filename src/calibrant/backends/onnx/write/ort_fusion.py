"""The forms that ONNX Runtime's optimizer turns into integer kernels, where plain Q/DQ would stay float.

Several of them use a Sum, which computes what an Add or an Identity does, but matches none of the optimizer's patterns.
"""

import onnx_ir as ir

from calibrant.backends.onnx.edit import is_op, is_stored, producer_of, set_input
from calibrant.backends.onnx.write.attention import streamline_attention
from calibrant.backends.onnx.write.layers import LayerWriter
from calibrant.network.layers import Layer, joins_bias
from calibrant.network.operators import MOVERS, SHAPE_QUERIES
from calibrant.planning.entries import LayerPlan, Mode


class OrtLayerWriter(LayerWriter):
    def before_layer(self, node: ir.Node, layer: Layer, plan: LayerPlan) -> None:
        if plan.mode.has_float_input:
            self._hide_dequantize(node, 1 - layer.weight_index)

    def wants_matmul(self, layer: Layer, plan: LayerPlan) -> bool:
        """Only MatMul has kernels for inputs that are not statically quantized."""
        return layer.is_linear and plan.mode is not Mode.STATIC

    def after_layer(self, node: ir.Node, bias_holder: ir.Node, layer: Layer, plan: LayerPlan) -> None:
        if node.op_type not in ("Gemm", "MatMul"):
            return
        joined = joins_bias(self.network, layer)
        if node.op_type == "MatMul" and joined:
            self._keep_add_apart(node, bias_holder, layer, plan)
        last = bias_holder if joined and plan.mode is Mode.STATIC else node
        self._hide_activation(last.outputs[0])

    def finish(self) -> None:
        self._take_shapes_from_codes()
        streamline_attention(self.editor)

    def _hide_dequantize(self, node: ir.Node, index: int) -> None:
        """The runtime quantizes any layer that it finds between DQ and Q, even one that is meant to stay float."""
        producer = producer_of(node, index)
        while producer is not None and is_op(producer, *MOVERS):
            producer = producer_of(producer, 0)
        if is_op(producer, "DequantizeLinear"):
            set_input(node, index, self.editor.add(node, "Sum", [node.inputs[index]], f"{node.name}_float_input"))

    def _keep_add_apart(self, node: ir.Node, bias_holder: ir.Node, layer: Layer, plan: LayerPlan) -> None:
        """The runtime would join the MatMul and a float Add into a float Gemm."""
        consumers = node.outputs[0].consumers()
        if len(consumers) != 1 or not is_op(consumers[0], "Add"):
            return
        add = consumers[0]
        shape = self.network.shapes.get(layer.input)
        would_join = shape is None or len(shape) == 2 or any(map(is_stored, add.inputs))
        becomes_integer_gemm = plan.integer_bias is not None and add is bias_holder
        becomes_matmul_nbits = plan.mode is Mode.WEIGHTS and plan.bias is not None and _stays_plain_gemm(node, add)
        if would_join and not becomes_integer_gemm and not becomes_matmul_nbits:
            add.op_type = "Sum"

    def _hide_activation(self, output: ir.Value) -> None:
        """The runtime does not fuse a product if a Relu or Clip follows it that no Q follows in turn."""
        consumers = output.consumers()
        if len(consumers) != 1 or not is_op(consumers[0], "Relu", "Clip"):
            return
        activation = consumers[0]
        later = activation.outputs[0].consumers()
        is_quantized = len(later) == 1 and is_op(later[0], "QuantizeLinear")
        if later and not is_quantized:
            set_input(activation, 0, self.editor.add(activation, "Sum", [output], f"{output.name}_float"))

    def _take_shapes_from_codes(self) -> None:
        """A Shape that read the floats would keep the DQ, and so the whole float tensor, alive."""
        for (consumer, _), given in self.inputs.items():
            node = self.editor.nodes.get(consumer)
            if node is not None and is_op(node, *SHAPE_QUERIES):
                node.replace_input_with(0, given.codes)


def _stays_plain_gemm(product: ir.Node, add: ir.Node) -> bool:
    """Whether the Gemm that they become takes in no Transpose or activation, either of which keeps it float."""
    if is_op(producer_of(product, 0), "Cast", "Dropout", "Identity", "Transpose"):
        return False
    return all(is_op(node, "Add", "Gelu", "Mul", "Reshape") for node in add.outputs[0].consumers())
