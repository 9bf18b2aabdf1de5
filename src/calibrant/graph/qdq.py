"""Writes grids and codes as QuantizeLinear and DequantizeLinear nodes."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
import xxhash

from calibrant.graph.edit import LARGE, Editor
from calibrant.numerics import Grid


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

    def round_trip(self, graph: ir.Graph, name: str, value: ir.Value, grid: Grid) -> tuple[ir.Value, ir.Value]:
        """The tensor as codes, and as floats again."""
        parameters = self.parameters(name, grid)
        codes = self.add(graph, "QuantizeLinear", [value, *parameters], f"{name}_quantized")
        return codes, self.add(graph, "DequantizeLinear", [codes, *parameters], f"{name}_dequantized")
