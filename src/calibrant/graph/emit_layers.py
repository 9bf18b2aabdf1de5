"""Writes a layer's weight and bias, or an embedding table, in the form that the target fuses."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from calibrant.graph.edit import input_at, is_op, is_stored, producer_of, set_input
from calibrant.graph.qdq import QdqEditor, QuantizedInput
from calibrant.numerics import Grid, Scheme
from calibrant.planning.layers import Layer
from calibrant.planning.network import Network
from calibrant.planning.plan import LayerPlan, TablePlan
from calibrant.planning.targets import MOVERS, ONNXRUNTIME, Target


class LayerWriter:
    def __init__(self, editor: QdqEditor, network: Network, target: Target) -> None:
        self._editor, self._network, self._target = editor, network, target
        self._matrices: dict[str, tuple[ir.Value, int, Grid]] = {}  # codes, the axis of their outputs, and their grid
        self._integer_biases: set[ir.Value] = set()
        self._dynamic: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}

    def write(self, layer: Layer, plan: LayerPlan, given: QuantizedInput | None) -> None:
        editor, node = self._editor, self._editor.nodes[layer.name]
        if plan.mode in ("float", "weights") and self._target is ONNXRUNTIME:
            self._keep_float_input(node, 1 - layer.weight_index)
        if plan.grid is None or plan.codes is None:
            return
        # ONNX Runtime has kernels for unquantized or dynamic inputs only for MatMul.
        as_matmul = self._target is ONNXRUNTIME and plan.mode != "static" and layer.is_linear
        axis = 1 if as_matmul else layer.axis or 0
        grid = _in_layout(plan.grid, axis)
        codes = editor.codes(
            f"{layer.weight_name}_quantized", plan.codes.T if as_matmul else layer.stored(plan.codes), grid
        )
        self._matrices[layer.name] = codes, axis, plan.grid
        set_input(node, layer.weight_index, editor.dequantized(node, layer.weight_name, codes, grid))
        if plan.mode == "dynamic":
            set_input(node, 0, self._quantized_at_run_time(node))
        holder, index = (editor.nodes[layer.bias_at[0].name], layer.bias_at[1]) if layer.bias_at else (node, 2)
        if plan.bias is not None and not layer.takes_bias:  # a shifted input gave it one
            holder, index = self._add_after(node, editor.constant(f"{layer.name}_bias", plan.bias)), 1
        if plan.bias is not None:
            integer = plan.mode == "static" and self._target.integer_bias and self._joins_bias(layer)
            set_input(holder, index, self._bias(holder, index, plan, given.grid if given and integer else None))
        if as_matmul and node.op_type == "Gemm":
            self._split_gemm(node)
        if given and given.row_scales is not None:
            restored = editor.add(node, "Mul", [node.outputs[0], given.row_scales], f"{layer.name}_restored")
            editor.take_over(node.outputs[0], restored, "_per_row")
        if self._target is ONNXRUNTIME and node.op_type == "MatMul" and self._joins_bias(layer):
            self._keep_apart(node, layer, plan)
        if self._target is ONNXRUNTIME and node.op_type in ("Gemm", "MatMul"):
            self._hide_activation((holder if plan.mode == "static" and self._joins_bias(layer) else node).outputs[0])

    def write_table(self, table: TablePlan) -> None:
        """Only the rows that are gathered get dequantized."""
        editor, name = self._editor, table.name
        if table.layer:
            codes, axis, grid = self._matrices[table.layer]
            if axis:  # the runtime transposes it once, when it loads the model
                codes = editor.add(editor.model.graph, "Transpose", [codes], f"{name}_rows", perm=[1, 0])
        else:
            assert table.grid and table.codes is not None
            codes, grid = editor.codes(f"{name}_quantized", table.codes, table.grid), table.grid
        scales = editor.constant(f"{name}_row_scale", grid.scale.reshape(-1, 1))
        gain = None if table.gain is None else editor.constant(f"{name}_gain", table.gain)
        for node, index in editor.values[name].uses():
            if not is_op(node, "Gather") or index:
                continue
            result, label = node.outputs[0], str(node.outputs[0].name)
            rows = editor.add(node, "Gather", [codes, node.inputs[1]], f"{label}_codes")
            rows = editor.add(node, "Cast", [rows], f"{label}_steps", to=ir.DataType.FLOAT)
            steps = editor.add(node, "Gather", [scales, node.inputs[1]], f"{label}_scale")
            rows = editor.add(node, "Mul", [rows, steps], f"{label}_rows")
            editor.take_over(
                result, rows if gain is None else editor.add(node, "Mul", [rows, gain], f"{label}_scaled"), "_float"
            )

    def _joins_bias(self, layer: Layer) -> bool:
        """Whether the runtime runs the layer and its bias as one operator, which for MatMul depends on shapes."""
        shape = self._network.shapes.get(layer.input)
        return layer.op.kind != "MatMul" or shape is None or len(shape) == 2 or None not in shape

    def _bias(self, holder: ir.Node, index: int, plan: LayerPlan, input_grid: Grid | None) -> ir.Value:
        assert plan.grid and plan.bias is not None
        old = input_at(holder, index)
        name = str(old.name) if old is not None else f"{plan.name}_bias"
        if input_grid is None:
            return self._editor.constant(f"{name}_adjusted", plan.bias.astype(np.float32))
        bias = self._editor.stored_on(holder, name, plan.bias, _bias_grid(input_grid, plan.grid))
        self._integer_biases.add(bias)
        return bias

    def _keep_apart(self, node: ir.Node, layer: Layer, plan: LayerPlan) -> None:
        """The runtime would join the MatMul and a float Add into a float Gemm. It leaves a Sum alone."""
        readers = node.outputs[0].consumers()
        if len(readers) == 1 and is_op(readers[0], "Add"):
            shape = self._network.shapes.get(layer.input)
            joined = shape is None or len(shape) == 2 or any(map(is_stored, readers[0].inputs))
            float_bias_fuses = plan.mode == "weights" and plan.bias is not None and _stays_plain(node, readers[0])
            if joined and not (float_bias_fuses or self._integer_biases.intersection(readers[0].inputs)):
                readers[0].op_type = "Sum"

    def _hide_activation(self, output: ir.Value) -> None:
        """The runtime does not fuse a product if a Relu or Clip follows it that no Q follows in turn."""
        readers = output.consumers()
        if len(readers) == 1 and is_op(readers[0], "Relu", "Clip"):
            later = readers[0].outputs[0].consumers()
            if later and not (len(later) == 1 and is_op(later[0], "QuantizeLinear")):
                set_input(readers[0], 0, self._editor.add(readers[0], "Sum", [output], f"{output.name}_float"))

    def _split_gemm(self, node: ir.Node) -> None:
        bias = input_at(node, 2)
        node.op_type = "MatMul"
        node.attributes.clear()
        node.resize_inputs(2)
        if bias is not None:
            self._add_after(node, bias)

    def _add_after(self, node: ir.Node, bias: ir.Value) -> ir.Node:
        total = self._editor.add(node, "Add", [node.outputs[0], bias], f"{node.name}_sum")
        self._editor.take_over(node.outputs[0], total, "_product")
        return total.producer() or node

    def _quantized_at_run_time(self, node: ir.Node) -> ir.Value:
        source = node.inputs[0]
        assert source is not None
        if (source, node.graph) not in self._dynamic:
            maker = self._editor.add(node, "DynamicQuantizeLinear", [source], f"{source.name}_quantized").producer()
            assert maker is not None
            floats = self._editor.add(node, "DequantizeLinear", maker.outputs, f"{source.name}_dequantized")
            self._dynamic[source, node.graph] = floats
        return self._dynamic[source, node.graph]

    def _keep_float_input(self, node: ir.Node, index: int) -> None:
        """The runtime quantizes any layer that it finds between DQ and Q. A Sum of one term hides the DQ."""
        maker = producer_of(node, index)
        while maker is not None and is_op(maker, *MOVERS):
            maker = producer_of(maker, 0)
        if is_op(maker, "DequantizeLinear"):
            set_input(node, index, self._editor.add(node, "Sum", [node.inputs[index]], f"{node.name}_float_input"))


def _stays_plain(product: ir.Node, total: ir.Node) -> bool:
    """Whether their Gemm takes in no Transpose or activation, so that it becomes a MatMulNBits with a bias."""
    before = is_op(producer_of(product, 0), "Cast", "Dropout", "Identity", "Transpose")
    return not before and all(is_op(node, "Add", "Gelu", "Mul", "Reshape") for node in total.outputs[0].consumers())


def _bias_grid(input_grid: Grid, weight_grid: Grid) -> Grid:
    scale = np.asarray(input_grid.scale * weight_grid.scale)
    scheme = Scheme("int32", symmetric=True, granularity=weight_grid.scheme.granularity)
    return Grid(scheme, scale, np.zeros(scale.shape, np.int32))


def _in_layout(grid: Grid, output_axis: int) -> Grid:
    """The grid of an (outputs, inputs) matrix, for a weight that holds its outputs on this axis."""
    if grid.scheme.granularity != "block":
        return replace(grid, scheme=replace(grid.scheme, axis=output_axis))
    scale, zero_point = (part.T if output_axis else part for part in (grid.scale, grid.zero_point))
    return Grid(replace(grid.scheme, axis=1 - output_axis), scale, zero_point)
