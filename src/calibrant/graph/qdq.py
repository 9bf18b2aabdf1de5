"""Writes grids and codes as QuantizeLinear and DequantizeLinear nodes."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir
import xxhash

from calibrant.graph.edit import LARGE, Editor
from calibrant.numerics import Grid
from calibrant.planning.plan import ActivationPlan


class QuantizedInput(NamedTuple):
    codes: ir.Value
    floats: ir.Value
    grid: Grid | None
    row_scales: ir.Value | None  # what the reader's output must be multiplied by


class QdqEditor(Editor):
    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._stored: dict[tuple[object, ...], ir.Value] = {}

    def codes(self, name: str, codes: np.ndarray, grid: Grid) -> ir.Value:
        """Equal weights are stored once, except for 4-bit ones: no runtime fuses those when they are shared."""
        codes = np.asarray(codes, order="C")
        if grid.scheme.format.bits == 4:
            return self.constant(name, codes.astype(ml_dtypes.int4))
        if codes.nbytes < LARGE:
            return self.constant(name, codes)
        key = codes.dtype, codes.shape, xxhash.xxh3_128_digest(codes.view(np.uint8).data)
        if key not in self._stored:
            self._stored[key] = self.constant(name, codes)
        return self._stored[key]

    def parameters(self, name: str, grid: Grid) -> list[ir.Value]:
        number = grid.scheme.format
        scale = self.constant(f"{name}_scale", np.asarray(grid.scale, order="C"))
        if number.bits in (4, 32) and not grid.zero_point.any():
            return [scale]
        storage = ml_dtypes.int4 if number.bits == 4 else number.storage
        return [scale, self.constant(f"{name}_zero_point", grid.zero_point.astype(storage, order="C"))]

    def dequantized(self, near: ir.Node, name: str, codes: ir.Value, grid: Grid) -> ir.Value:
        scheme = grid.scheme
        attributes: dict[str, Any] = {} if scheme.granularity == "tensor" else {"axis": scheme.axis}
        if scheme.granularity == "block":
            attributes["block_size"] = scheme.block_size
        inputs = [codes, *self.parameters(name, grid)]
        return self.add(near, "DequantizeLinear", inputs, f"{name}_dequantized", **attributes)

    def stored_on(self, near: ir.Node, name: str, values: np.ndarray, grid: Grid) -> ir.Value:
        return self.dequantized(near, name, self.codes(f"{name}_quantized", grid.quantize(values), grid), grid)

    def activation(self, graph: ir.Graph, value: ir.Value, plan: ActivationPlan) -> QuantizedInput:
        name, peaks = plan.tensor, None
        if plan.shift is not None and not plan.restored:
            value = self.add(graph, "Add", [value, self.constant(f"{name}_shift", -plan.shift)], f"{name}_shifted")
        if plan.gain is not None and not plan.restored:
            value = self.add(graph, "Mul", [value, self.constant(f"{name}_gain", plan.gain)], f"{name}_scaled")
        if plan.row_floor is not None:
            peaks = self._row_peaks(graph, value, plan)
            value = self.add(graph, "Div", [value, peaks], f"{name}_per_row")
        if plan.grid is None:
            return QuantizedInput(value, value, None, None)
        parameters = self.parameters(name, plan.grid)
        codes = self.add(graph, "QuantizeLinear", [value, *parameters], f"{name}_quantized")
        floats = self.add(graph, "DequantizeLinear", [codes, *parameters], f"{name}_dequantized")
        if plan.restored and plan.gain is not None:
            floats = self.add(graph, "Mul", [floats, self.constant(f"{name}_gain", 1 / plan.gain)], f"{name}_restored")
        if plan.restored and plan.shift is not None:
            floats = self.add(graph, "Add", [floats, self.constant(f"{name}_shift", plan.shift)], f"{name}_unshifted")
        return QuantizedInput(codes, floats, plan.grid, peaks)

    def _row_peaks(self, graph: ir.Graph, value: ir.Value, plan: ActivationPlan) -> ir.Value:
        name = plan.tensor
        sizes = self.add(graph, "Abs", [value], f"{name}_magnitudes") if plan.row_magnitudes else value
        peaks = self.row_maxima(graph, sizes, f"{name}_peaks")
        return self.add(
            graph, "Max", [peaks, self.constant(f"{name}_floor", np.float32(plan.row_floor))], f"{name}_row_scale"
        )
