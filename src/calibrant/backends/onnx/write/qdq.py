"""Writes grids and codes as QuantizeLinear and DequantizeLinear nodes."""

from typing import Any

import numpy as np
import onnx_ir as ir
import xxhash

from calibrant.backends.onnx.edit import LARGE, Editor
from calibrant.core.numerics import Grid, NumberFormat


class QdqEditor(Editor):
    """An editor that also adds quantized constants."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._codes_by_content: dict[tuple[object, ...], ir.Value] = {}

    def codes(self, name: str, codes: np.ndarray, number: NumberFormat) -> ir.Value:
        """Large codes that are equal are stored once, except below 8 bits: no runtime fuses those when shared."""
        elements: np.ndarray = np.asarray(codes, order="C").astype(number.element_type, copy=False)
        if number.bits < 8 or elements.nbytes < LARGE:
            return self.constant(name, elements)
        content = elements.dtype, elements.shape, xxhash.xxh3_128_digest(elements.view(np.uint8).data)
        if content not in self._codes_by_content:
            self._codes_by_content[content] = self.constant(name, elements)
        return self._codes_by_content[content]

    def parameters(self, name: str, grid: Grid) -> list[ir.Value]:
        """The scale and zero point, as the further inputs of a Q or DQ."""
        number = grid.scheme.format
        scale = self.constant(f"{name}_scale", np.asarray(grid.scale, order="C"))
        # An activation's zero point also tells its type. Formats that only constants have can do without.
        is_for_constants = number.bits < 8 or number.bits > 16
        if is_for_constants and not grid.zero_point.any():
            return [scale]
        return [scale, self.constant(f"{name}_zero_point", grid.zero_point.astype(number.element_type, order="C"))]

    def dequantized(self, near: ir.Node, name: str, codes: ir.Value, grid: Grid) -> ir.Value:
        """The floats that stored codes stand for."""
        scheme = grid.scheme
        attributes: dict[str, Any] = {}
        if scheme.granularity != "tensor":
            attributes["axis"] = scheme.axis
        if scheme.granularity == "block":
            attributes["block_size"] = scheme.block_size
        inputs = [codes, *self.parameters(name, grid)]
        return self.add(near, "DequantizeLinear", inputs, f"{name}_dequantized", **attributes)

    def foldable(self, near: ir.Node, name: str, codes: ir.Value, grid: Grid) -> ir.Value:
        """The same floats by Cast, Sub and Mul, which a runtime computes once, when it loads the model."""
        assert codes.shape is not None
        shape = codes.shape.numpy()
        steps = self.add(near, "Cast", [codes], f"{name}_steps", to=ir.DataType.FLOAT)
        if grid.zero_point.any():
            zero_point = grid.spread(grid.zero_point, shape).astype(np.float32)
            steps = self.add(near, "Sub", [steps, self.constant(f"{name}_zero_point", zero_point)], f"{name}_centred")
        scale = self.constant(f"{name}_scale", grid.spread(grid.scale, shape))
        return self.add(near, "Mul", [steps, scale], f"{name}_dequantized")

    def quantized_constant(self, near: ir.Node, name: str, codes: np.ndarray, grid: Grid) -> ir.Value:
        """Store codes, and give the floats that they stand for."""
        return self.dequantized(near, name, self.codes(f"{name}_quantized", codes, grid.scheme.format), grid)
