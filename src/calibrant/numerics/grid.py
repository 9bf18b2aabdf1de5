"""Scales and zero points, and rounding onto them exactly as ONNX's QuantizeLinear does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from calibrant.numerics.scheme import Scheme


@dataclass(frozen=True, eq=False)
class Grid:
    """The values `(code - zero_point) * scale`. Both arrays are shaped as DequantizeLinear takes them."""

    scheme: Scheme
    scale: np.ndarray
    zero_point: np.ndarray

    def quantize(self, values: ArrayLike) -> np.ndarray:
        """The nearest codes, ties to even, saturating."""
        number = self.scheme.format
        # float32 cannot hold every int32.
        real = np.asarray(values, np.float64 if number.bits > 16 else np.float32)
        with np.errstate(over="ignore"):
            steps = np.asarray(real / self.spread(self.scale, real.shape))
        if not number.is_float:
            np.rint(steps, out=steps)
            steps += self.spread(self.zero_point.astype(steps.dtype), real.shape)
        return np.clip(steps, *self.scheme.bounds, out=steps).astype(number.storage)

    def dequantize(self, codes: np.ndarray) -> np.ndarray:
        steps = codes.astype(np.float32)
        steps -= self.spread(self.zero_point.astype(np.float32), codes.shape)
        steps *= self.spread(self.scale, codes.shape)
        return steps

    def snap(self, values: ArrayLike) -> np.ndarray:
        """The nearest values on the grid."""
        return self.dequantize(self.quantize(values))

    @property
    def range(self) -> tuple[float, float]:
        """The lowest and highest value on the grid."""
        lowest, highest = ((bound - self.zero_point.astype(np.float64)) * self.scale for bound in self.scheme.bounds)
        return float(np.min(lowest)), float(np.max(highest))

    def spread(self, parameter: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """A scale or zero point, made to broadcast against a tensor of this shape."""
        if self.scheme.granularity == "tensor":
            return parameter
        axis = self.scheme.axis % len(shape)
        if self.scheme.granularity == "channel":
            return parameter.reshape([-1 if i == axis else 1 for i in range(len(shape))])
        spread = parameter.repeat(min(self.scheme.block_size, shape[axis]), axis)
        return spread[(slice(None),) * axis + (slice(shape[axis]),)]
