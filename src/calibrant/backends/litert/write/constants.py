"""Writes the constants of an operator: a layer's weight and bias, other operands, and embedding tables."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import xxhash

from calibrant.backends.litert.editing import LiteRtEditor
from calibrant.backends.litert.graph import Operator, Options, Quantization, Tensor
from calibrant.backends.litert.layouts import WEIGHT_INDEX, WEIGHT_LAYOUTS, file_position
from calibrant.core.network.layers import BIAS_INDEX, Layer
from calibrant.core.numerics import Grid
from calibrant.graph.planning.entries import ConstantPlan, LayerPlan


class Constants:
    """Of one subgraph. What several operators would get alike is written once."""

    def __init__(self, editor: LiteRtEditor) -> None:
        self._editor = editor
        self._written: dict[object, str] = {}
        self._dequantized: dict[str, str] = {}

    def operand(self, operator: Operator, plan: ConstantPlan, as_floats: bool) -> Operator:
        """The operator with the input that the plan changes."""
        position = file_position(operator, plan.index)
        old = operator.input(position)
        if plan.grid is None or plan.codes is None:
            values = _in_file_layout(operator, plan.index, np.asarray(plan.values, np.float32))
            return operator.with_input(position, self._stored(old, values))
        axis = int(np.argmax(plan.codes.shape or (1,)))  # that of the channels, if each has a scale
        codes = self._codes(old, plan.codes, plan.grid, axis)
        return operator.with_input(position, self._as_floats(codes) if as_floats else codes)

    def weight(self, operator: Operator, layer: Layer, plan: LayerPlan, as_floats: bool) -> Operator:
        """The operator with the layer's codes. `as_floats` puts a DEQUANTIZE between them."""
        assert plan.grid and plan.codes is not None
        position = file_position(operator, layer.weight_index)
        layout = WEIGHT_LAYOUTS.get(operator.code)
        values = _in_file_layout(operator, layer.weight_index, layer.stored(plan.codes))
        axis = layout.output_axis if layout else layer.axis or 0
        codes = self._codes(operator.inputs[position], values, plan.grid, axis)
        return operator.with_input(position, self._as_floats(codes) if as_floats else codes)

    def bias(self, operator: Operator, layer: Layer, plan: LayerPlan, input_grid: Grid | None) -> Operator:
        """The operator with the layer's bias: in integers if it has an `input_grid`, and otherwise in float."""
        position = file_position(operator, BIAS_INDEX)
        name = operator.input(position) or f"{operator.name}/bias"
        if operator.code not in WEIGHT_LAYOUTS:
            return operator
        if input_grid is None:
            return (
                operator
                if plan.bias is None
                else operator.with_input(position, self._stored(name, plan.bias.astype(np.float32)))
            )

        is_wide = input_grid.scheme.format.bits > 8
        if plan.integer_bias:
            scale = plan.integer_bias.scale
            codes = plan.integer_bias.codes
        elif is_wide:  # the bias's type chooses the accumulator's, and 32 bits would overflow
            assert plan.grid
            scale = input_grid.scale * plan.grid.scale
            codes = np.zeros(layer.outputs, np.int64)
        else:
            return operator
        quantization = Quantization(np.asarray(scale, np.float32).ravel(), np.zeros(np.size(scale), np.int64))
        return operator.with_input(
            position, self._stored(name, codes.astype(np.int64) if is_wide else codes, quantization)
        )

    def look_up(
        self, operator: Operator, ids: str, output: Tensor, grid: Grid, codes: np.ndarray, gain: np.ndarray | None
    ) -> None:
        """Append what gathers a table's rows as integers, and then scales each. No kernel has a scale for each row."""
        editor = self._editor
        table = operator.inputs[file_position(operator, 0)]
        along_rows = Options("GatherOptions", {"axis": 0})

        def step(suffix: str, dtype: str = output.type) -> Tensor:
            return output.like(editor.fresh(f"{output.name}/{suffix}"), dtype)

        rows = editor.compute("GATHER", [self._stored(table, codes), ids], step("codes", codes.dtype.name), along_rows)
        rows = editor.compute("CAST", [rows], step("steps"))
        scale_table = self._stored(f"{table}/scales", grid.scale.reshape(-1, 1))
        scales = editor.compute(
            "GATHER", [scale_table, ids], replace(step("scales"), shape=(*output.shape[:-1], 1)), along_rows
        )
        if gain is not None:
            rows = editor.compute(
                "MUL", [rows, self._stored(f"{table}/gain", gain)], step("gained"), Options("MulOptions")
            )
        editor.compute("MUL", [rows, scales], output, Options("MulOptions"))

    def _codes(self, old: str, codes: np.ndarray, grid: Grid, axis: int) -> str:
        number = grid.scheme.format
        quantization = Quantization.of(grid, axis)
        if number.bits >= 8:
            return self._stored(old, codes.astype(number.element_type), quantization)
        packed = number.pack(codes.ravel()).view(np.uint8)
        return self._once(Tensor(old, number.name, codes.shape, data=packed, quantization=quantization))

    def _stored(self, old: str, values: np.ndarray, quantization: Quantization | None = None) -> str:
        return self._once(Tensor.constant(old, values, quantization))

    def _once(self, tensor: Tensor) -> str:
        """In the file it gets the old constant's name, without the further ones that a converter lists after a ";".

        Those can outweigh the weights of a small layer.
        """
        assert tensor.data is not None
        parameters = tensor.quantization and tensor.quantization.key
        key = tensor.name, tensor.type, tensor.shape, parameters, xxhash.xxh3_128_digest(tensor.data.data)
        if key not in self._written:
            stored_name = tensor.name.partition(";")[0].encode()
            old = self._editor.tensors.get(tensor.name)
            pattern = old.pattern if old and old.shape == tensor.shape else None
            named = replace(tensor, name=self._editor.fresh(tensor.name), stored_name=stored_name, pattern=pattern)
            self._written[key] = self._editor.put(named)
        return self._written[key]

    def _as_floats(self, codes: str) -> str:
        if codes not in self._dequantized:
            floats = self._editor.tensors[codes].like(self._editor.fresh(f"{codes}_float32"))
            self._dequantized[codes] = self._editor.compute("DEQUANTIZE", [codes], floats)
        return self._dequantized[codes]


def _in_file_layout(operator: Operator, index: int, values: np.ndarray) -> np.ndarray:
    layout = WEIGHT_LAYOUTS.get(operator.code)
    return layout.to_file(values) if layout and index == WEIGHT_INDEX else values
