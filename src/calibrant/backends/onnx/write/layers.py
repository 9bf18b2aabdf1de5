"""Writes a layer's weight and bias, or an embedding table, as plain Q/DQ."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import input_at, is_op, set_input
from calibrant.backends.onnx.write.activations import QuantizedInputs
from calibrant.backends.onnx.write.qdq import QdqEditor
from calibrant.core.network.graph import Network
from calibrant.core.network.layers import BIAS_INDEX, Layer
from calibrant.core.numerics import Grid, Scheme
from calibrant.graph.planning.entries import LayerPlan, Mode, TablePlan


class _StoredMatrix(NamedTuple):
    codes: ir.Value
    output_axis: int
    grid: Grid  # of the matrix of (outputs, inputs)


class LayerWriter:
    """A runtime that fuses only certain forms gets a subclass, which overrides the first five methods."""

    def __init__(self, editor: QdqEditor, network: Network, inputs: QuantizedInputs) -> None:
        self.editor = editor
        self.network = network
        self.inputs = inputs
        self._matrices: dict[str, _StoredMatrix] = {}
        self._quantized_at_run_time: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}

    def before_layer(self, node: ir.Node, layer: Layer, plan: LayerPlan) -> None:
        """Called for every layer, float ones too."""

    def wants_matmul(self, layer: Layer, plan: LayerPlan) -> bool:
        """Whether a linear layer must be a MatMul with a weight of (inputs, outputs), whatever it was."""
        return False

    def weight_floats(self, node: ir.Node, layer: Layer, plan: LayerPlan, codes: ir.Value, grid: Grid) -> ir.Value:
        """What the layer reads in place of its weight."""
        return self.editor.dequantized(node, layer.weight_name, codes, grid)

    def after_layer(self, node: ir.Node, bias_holder: ir.Node, layer: Layer, plan: LayerPlan) -> None:
        """Called for every layer whose weight was quantized."""

    def finish(self) -> None:
        """Called when all layers and tables are written."""

    def write_layer(self, layer: Layer, plan: LayerPlan) -> None:
        node = self.editor.nodes[layer.name]
        self.before_layer(node, layer, plan)
        if plan.grid is None:
            return
        as_matmul = self.wants_matmul(layer, plan)
        self._write_weight(node, layer, plan, as_matmul)
        if plan.mode is Mode.DYNAMIC:
            set_input(node, 0, self._dynamic_input(node))
        bias_holder = self._write_bias(node, layer, plan)
        if as_matmul and node.op_type == "Gemm":
            self._split_gemm(node)
        given = self.inputs.get((layer.name, layer.input))
        if given and given.row_scales is not None:
            restored = self.editor.add(node, "Mul", [node.outputs[0], given.row_scales], f"{layer.name}_restored")
            self.editor.take_over(node.outputs[0], restored, "_per_row")
        self.after_layer(node, bias_holder, layer, plan)

    def write_table(self, table: TablePlan) -> None:
        """Only the rows that are gathered get dequantized."""
        editor = self.editor
        codes, grid = self._table_codes(table)
        if grid.scheme.granularity == "block":
            gather = partial(self._gather_blocks, codes, editor.parameters(table.name, grid), grid.scheme.block_size)
        else:
            gather = partial(
                self._gather_rows, codes, editor.constant(f"{table.name}_row_scale", grid.scale.reshape(-1, 1))
            )
        gain = None if table.gain is None else editor.constant(f"{table.name}_gain", table.gain)
        for node, index in editor.values[table.name].uses():
            if not is_op(node, "Gather") or index != 0:
                continue
            name = str(node.outputs[0].name)
            rows = gather(node, name)
            if gain is not None:
                rows = editor.add(node, "Mul", [rows, gain], f"{name}_scaled")
            editor.take_over(node.outputs[0], rows, "_float")

    def _gather_rows(self, codes: ir.Value, scales: ir.Value, node: ir.Node, name: str) -> ir.Value:
        editor = self.editor
        row_numbers = node.inputs[1]
        row_codes = editor.add(node, "Gather", [codes, row_numbers], f"{name}_codes")
        steps = editor.add(node, "Cast", [row_codes], f"{name}_steps", to=ir.DataType.FLOAT)
        row_scales = editor.add(node, "Gather", [scales, row_numbers], f"{name}_scale")
        return editor.add(node, "Mul", [steps, row_scales], f"{name}_rows")

    def _gather_blocks(
        self, codes: ir.Value, parameters: list[ir.Value], block_size: int, node: ir.Node, name: str
    ) -> ir.Value:
        """No standard operator gathers 4-bit codes."""
        inputs = [codes, node.inputs[1], *parameters]
        return self.editor.add_runtimes_own(node, "GatherBlockQuantized", inputs, f"{name}_rows", block_size=block_size)

    def _table_codes(self, table: TablePlan) -> tuple[ir.Value, Grid]:
        editor = self.editor
        if table.layer is None:
            assert table.grid and table.codes is not None
            return editor.codes(f"{table.name}_quantized", table.codes, table.grid.scheme.format), table.grid
        codes, output_axis, grid = self._matrices[table.layer]
        if output_axis != 0:  # the runtime transposes it once, when it loads the model
            codes = editor.add(editor.model.graph, "Transpose", [codes], f"{table.name}_rows", perm=[1, 0])
        return codes, grid

    def _write_weight(self, node: ir.Node, layer: Layer, plan: LayerPlan, as_matmul: bool) -> None:
        assert plan.grid and plan.codes is not None
        if as_matmul:
            output_axis = 1
            stored_codes = plan.codes.T
        else:
            output_axis = layer.axis or 0
            stored_codes = layer.stored(plan.codes)
        grid = _in_layout(plan.grid, output_axis)
        codes = self.editor.codes(f"{layer.weight_name}_quantized", stored_codes, grid.scheme.format)
        self._matrices[layer.name] = _StoredMatrix(codes, output_axis, plan.grid)
        set_input(node, layer.weight_index, self.weight_floats(node, layer, plan, codes, grid))

    def _write_bias(self, node: ir.Node, layer: Layer, plan: LayerPlan) -> ir.Node:
        """Gives the node that holds the bias."""
        editor = self.editor
        holder = editor.nodes[layer.bias_at.op.name] if layer.bias_at else node
        position = layer.bias_at.position if layer.bias_at else BIAS_INDEX
        if plan.bias is None:
            return holder
        if not layer.takes_bias:  # a shifted input gave it one
            holder = self._add_after(node, editor.constant(f"{layer.name}_bias", plan.bias))
            position = 1

        old = input_at(holder, position)
        name = f"{plan.name}_bias" if old is None else str(old.name)
        if plan.integer_bias is None:
            bias = editor.constant(f"{name}_adjusted", plan.bias.astype(np.float32))
        else:
            scale = plan.integer_bias.scale
            codes = plan.integer_bias.codes
            scheme = Scheme(codes.dtype.name, symmetric=True, granularity="channel" if scale.ndim else "tensor")
            bias = editor.quantized_constant(holder, name, codes, Grid(scheme, scale, np.zeros(scale.shape, np.int32)))
        set_input(holder, position, bias)
        return holder

    def _split_gemm(self, node: ir.Node) -> None:
        bias = input_at(node, BIAS_INDEX)
        node.op_type = "MatMul"
        node.attributes.clear()
        node.resize_inputs(2)
        if bias is not None:
            self._add_after(node, bias)

    def _add_after(self, node: ir.Node, bias: ir.Value) -> ir.Node:
        total = self.editor.add(node, "Add", [node.outputs[0], bias], f"{node.name}_sum")
        self.editor.take_over(node.outputs[0], total, "_product")
        add = total.producer()
        assert add is not None
        return add

    def _dynamic_input(self, node: ir.Node) -> ir.Value:
        """Layers that read the same tensor in the same graph share its quantizer."""
        tensor = node.inputs[0]
        assert tensor is not None
        key = tensor, node.graph
        if key not in self._quantized_at_run_time:
            quantize = self.editor.add(node, "DynamicQuantizeLinear", [tensor], f"{tensor.name}_quantized").producer()
            assert quantize is not None
            floats = self.editor.add(node, "DequantizeLinear", quantize.outputs, f"{tensor.name}_dequantized")
            self._quantized_at_run_time[key] = floats
        return self._quantized_at_run_time[key]


def _in_layout(grid: Grid, output_axis: int) -> Grid:
    """The grid of an (outputs, inputs) matrix, for a weight that holds its outputs on this axis."""
    if grid.scheme.granularity != "block":
        return replace(grid, scheme=replace(grid.scheme, axis=output_axis))
    if output_axis == 0:
        return replace(grid, scheme=replace(grid.scheme, axis=1))
    return Grid(replace(grid.scheme, axis=0), grid.scale.T, grid.zero_point.T)
