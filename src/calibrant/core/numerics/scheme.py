"""`Scheme`, which says how a tensor is to be quantized, and `Grid`, which is a scheme with its scales chosen."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import ArrayLike

from calibrant.core.numerics.formats import FORMATS, NumberFormat, number_format
from calibrant.core.numerics.scales import scale_and_zero_point
from calibrant.errors import CalibrantError, choose

GRANULARITIES = ("tensor", "channel", "block")


@dataclass(frozen=True)
class Scheme:
    """A number format, and which values share a scale.

    Args:
        dtype: The number format: "int4", "int8", "uint8", "int16", "uint16", "int32" or "fp8".
        symmetric: Put zero at the middle code, so that the range is the same on both sides. Float formats always do.
        granularity: What shares a scale: the whole "tensor", each "channel", or each "block".
        axis: The axis that holds the channels, or that is cut into blocks. By default it is the first for channels
            and the last for blocks.
        block_size: How many neighbouring values make a block. The last block may be shorter.
        narrow: Leave the lowest code unused, so that int8 spans -127 to 127.
        reduce_range: Give up one bit, for CPUs whose sums of 8-bit products saturate.
    """

    dtype: str = "int8"
    _: KW_ONLY
    symmetric: bool = False
    granularity: str = "tensor"
    axis: int = None  # type: ignore[assignment]
    block_size: int = 64
    narrow: bool = False
    reduce_range: bool = False

    def __post_init__(self) -> None:
        number = number_format(self.dtype)
        object.__setattr__(self, "dtype", number.name)
        object.__setattr__(self, "symmetric", bool(self.symmetric) or number.is_float)
        object.__setattr__(self, "granularity", choose("granularity", self.granularity, GRANULARITIES))
        if self.axis is None:
            object.__setattr__(self, "axis", -1 if self.granularity == "block" else 0)
        if type(self.block_size) is not int or self.block_size < 1:
            raise CalibrantError(f"block_size must be a whole number of at least 1, not {self.block_size!r}.")

    @property
    def format(self) -> NumberFormat:
        """The number format that `dtype` names."""
        return FORMATS[self.dtype]

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest and highest code in use."""
        return self.format.bounds(narrow=self.narrow, reduce_range=self.reduce_range)

    def extremes(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The minimum and maximum of each group of values that shares a scale.

        Those of a tensor or a channel are widened to hold zero, so that an empty one has them too.

        Args:
            values: The tensor to quantize.
        """
        if self.granularity == "tensor":
            return np.asarray(values.min(initial=0)), np.asarray(values.max(initial=0))
        if not -values.ndim <= self.axis < values.ndim:
            raise CalibrantError(f"A tensor of shape {values.shape} has no axis {self.axis}. Choose another `axis`.")
        axis = self.axis % values.ndim
        if self.granularity == "channel":
            others = tuple(i for i in range(values.ndim) if i != axis)
            return values.min(others, initial=0), values.max(others, initial=0)
        starts = np.arange(0, values.shape[axis], self.block_size)
        return np.minimum.reduceat(values, starts, axis), np.maximum.reduceat(values, starts, axis)

    def grid(self, low: ArrayLike, high: ArrayLike, min_scale: ArrayLike = 0.0) -> Grid:
        """The grid that spans these ranges, each first widened to hold zero exactly.

        Args:
            low: The lowest value to represent: one number, or one for each channel or block.
            high: The highest value to represent, shaped like `low`.
            min_scale: No scale is smaller than this.
        """
        scale, zero_point = scale_and_zero_point(low, high, self.bounds, self.symmetric, min_scale)
        return Grid(self, scale, zero_point)

    def fit(self, values: np.ndarray, min_scale: ArrayLike = 0.0) -> Grid:
        """The grid that spans these values, so that none is clipped.

        Args:
            values: The tensor to quantize.
            min_scale: No scale is smaller than this.
        """
        return self.grid(*self.extremes(values), min_scale)

    def __str__(self) -> str:
        groups = f"blocks of {self.block_size}" if self.granularity == "block" else f"per {self.granularity}"
        kind = "symmetric" if self.symmetric else "affine"
        text = f"{self.dtype} {kind} {groups}"
        return f"{text}, reduced range" if self.reduce_range else text


@dataclass(frozen=True, eq=False)
class Grid:
    """The values `(code - zero_point) * scale`, and rounding onto them exactly as ONNX's QuantizeLinear does.

    Args:
        scheme: The number format, and which values share a scale.
        scale: float32, shaped as DequantizeLinear takes it: a scalar for a tensor, a vector for channels, and for
            blocks the tensor's shape with one entry for each block along the scheme's axis.
        zero_point: int32, shaped like `scale`.
    """

    scheme: Scheme
    scale: np.ndarray
    zero_point: np.ndarray

    def quantize(self, values: ArrayLike) -> np.ndarray:
        """The nearest codes. Ties go to even, and values beyond the grid saturate.

        Args:
            values: A tensor of the shape that the grid was made for.
        """
        number = self.scheme.format
        real: np.ndarray = np.asarray(values, number.working_type)
        with np.errstate(over="ignore"):
            steps = np.asarray(real / self.spread(self.scale, real.shape))
        zero_point = self.spread(self.zero_point.astype(steps.dtype), real.shape)
        return number.round(steps, zero_point, self.scheme.bounds)

    def dequantize(self, codes: np.ndarray) -> np.ndarray:
        """The float32 values that codes stand for.

        Args:
            codes: As `quantize` returns them.
        """
        values = codes.astype(np.float32)
        values -= self.spread(self.zero_point.astype(np.float32), codes.shape)
        values *= self.spread(self.scale, codes.shape)
        return values

    def snap(self, values: ArrayLike) -> np.ndarray:
        """The nearest values on the grid.

        Args:
            values: A tensor of the shape that the grid was made for.
        """
        return self.dequantize(self.quantize(values))

    @property
    def range(self) -> tuple[float, float]:
        """The lowest and highest value on the grid."""
        lowest, highest = self.scheme.bounds
        zero_point = self.zero_point.astype(np.float64)
        low = np.min((lowest - zero_point) * self.scale)
        high = np.max((highest - zero_point) * self.scale)
        return float(low), float(high)

    def spread(self, parameter: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """A scale or zero point, made to broadcast against a tensor.

        Args:
            parameter: An array shaped like `scale`.
            shape: The tensor's shape.
        """
        if self.scheme.granularity == "tensor":
            return parameter
        axis = self.scheme.axis % len(shape)
        if self.scheme.granularity == "channel":
            return parameter.reshape([-1 if i == axis else 1 for i in range(len(shape))])
        length = shape[axis]
        repeated = parameter.repeat(min(self.scheme.block_size, length), axis)
        without_overhang = [slice(None)] * len(shape)
        without_overhang[axis] = slice(length)
        return repeated[tuple(without_overhang)]
