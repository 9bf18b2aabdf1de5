"""The forms that ONNX Runtime's optimizer turns into integer kernels, where plain Q/DQ would stay float.

Several of them use a Sum, which computes what an Add or an Identity does, but matches none of the optimizer's patterns.
"""

from functools import cached_property

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import all_nodes, is_op, is_stored, producer_of, set_input, stored
from calibrant.backends.onnx.write.attention import streamline_attention
from calibrant.backends.onnx.write.fused_forms import write_fused_forms
from calibrant.backends.onnx.write.layers import LayerWriter
from calibrant.backends.onnx.write.packed import Packer
from calibrant.core.network.layers import Layer, joins_bias
from calibrant.core.network.operators import MOVERS, SHAPE_QUERIES
from calibrant.core.numerics import Grid, Scheme
from calibrant.graph.planning.entries import LayerPlan, Mode


class OrtLayerWriter(LayerWriter):
    def before_layer(self, node: ir.Node, layer: Layer, plan: LayerPlan) -> None:
        if plan.mode.has_float_input:
            self._hide_dequantize(node, 1 - layer.weight_index)

    def wants_matmul(self, layer: Layer, plan: LayerPlan) -> bool:
        """Only MatMul has kernels for inputs that are not statically quantized."""
        return layer.is_linear and plan.mode is not Mode.STATIC and not plan.exact_input

    def weight_floats(self, node: ir.Node, layer: Layer, plan: LayerPlan, codes: ir.Value, grid: Grid) -> ir.Value:
        """A DQ that no kernel takes in is run on every call, and keeps the float kernel from packing its weight."""
        if plan.mode is Mode.WEIGHTS and (plan.exact_input or layer.op.kind == "Conv"):
            return self.editor.foldable(node, layer.weight_name, codes, grid)
        return super().weight_floats(node, layer, plan, codes, grid)

    def after_layer(self, node: ir.Node, bias_holder: ir.Node, layer: Layer, plan: LayerPlan) -> None:
        if node.op_type not in ("Gemm", "MatMul") or plan.exact_input:
            return
        if plan.mode is Mode.WEIGHTS and layer.is_linear and layer.op.scope != 0:
            assert plan.grid and plan.codes is not None
            self._packer.pack(node, layer.weight_name, plan.codes, plan.grid)
        joined = joins_bias(self.network, layer)
        if node.op_type == "MatMul" and joined:
            self._keep_add_apart(node, bias_holder, layer, plan)
        last = bias_holder if joined and plan.mode is Mode.STATIC else node
        self._hide_activation(last.outputs[0])

    def finish(self) -> None:
        self._take_shapes_from_codes()
        for node in list(all_nodes(self.editor.model)):
            if is_op(node, "HardSigmoid"):
                self._hard_sigmoid_as_add(node)
            if is_op(node, "LayerNormalization"):
                _keep_residual_apart(node)
        streamline_attention(self.editor)
        write_fused_forms(self.editor)

    @cached_property
    def _packer(self) -> Packer:
        return Packer(self.editor)

    def _hard_sigmoid_as_add(self, node: ir.Node) -> None:
        """It has no integer kernel. But before a grid within [0, 1] it is alpha * x + beta, since the Q clips."""
        dequantize = producer_of(node, 0)
        consumers = node.outputs[0].consumers()
        if dequantize is None or not is_op(dequantize, "DequantizeLinear") or len(consumers) != 1:
            return
        quantize = consumers[0]
        parameters = [*dequantize.inputs[1:], *quantize.inputs[1:]]
        if not is_op(quantize, "QuantizeLinear") or len(parameters) != 4 or not all(map(is_stored, parameters)):
            return
        input_scale, input_zero, output_scale, output_zero = (stored(value).numpy() for value in parameters)
        alpha = node.attributes.get_float("alpha", 0.2)
        beta = node.attributes.get_float("beta", 0.5)
        clips_alike = output_zero.dtype == np.uint8 and output_zero == 0 and 255 * output_scale <= 1 + 1e-6
        if not clips_alike or input_zero.dtype != np.uint8 or input_scale.size != 1 or min(alpha, beta) <= 0:
            return

        editor = self.editor
        name = str(node.outputs[0].name)
        slope = editor.constant(f"{name}_slope", np.float32(input_scale * alpha))
        sloped = editor.add(node, "DequantizeLinear", [dequantize.inputs[0], slope, parameters[1]], f"{name}_sloped")
        grid = Grid(Scheme("uint8"), np.array(beta, np.float32), np.array(0, np.int32))
        offset = editor.quantized_constant(node, f"{name}_offset", np.ones(1, np.uint8), grid)
        editor.take_over(node.outputs[0], editor.add(node, "Add", [sloped, offset], f"{name}_sum"), "_float")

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


def _keep_residual_apart(normalization: ir.Node) -> None:
    """The runtime would join it and the Add before it into SkipLayerNormalization, which is slower than the two."""
    add = producer_of(normalization, 0)
    if add is not None and is_op(add, "Add") and not any(map(is_stored, add.inputs)):
        add.op_type = "Sum"


def _stays_plain_gemm(product: ir.Node, add: ir.Node) -> bool:
    """Whether the Gemm that they become takes in no Transpose or activation, either of which keeps it float."""
    if is_op(producer_of(product, 0), "Cast", "Dropout", "Identity", "Transpose"):
        return False
    return all(is_op(node, "Add", "Gelu", "Mul", "Reshape") for node in add.outputs[0].consumers())
