"""How a tensor is to be quantized, and the grid that this gives for a range."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import ArrayLike

from calibrant.errors import CalibrantError, choose
from calibrant.numerics.formats import FORMATS, NumberFormat, number_format
from calibrant.numerics.grid import Grid

GRANULARITIES = ("tensor", "channel", "block")

# Some kernels flush smaller scales to zero, and then divide by them.
_SMALLEST_SCALE = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class Scheme:
    """A number format, and which values share a scale.

    `axis` holds the channels, or is cut into blocks of `block_size`. It defaults to the first axis for channels and
    the last for blocks. `narrow` leaves the lowest code unused, so that int8 spans -127 to 127. `reduce_range` gives
    up one bit, for CPUs whose 8-bit products saturate.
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
        return FORMATS[self.dtype]

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest and highest code in use."""
        lowest, highest = self.format.lowest, self.format.highest
        if self.format.is_float:
            return lowest, highest
        if self.reduce_range:
            lowest, highest = lowest // 2, highest // 2
        return lowest + self.narrow, highest

    def extremes(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The minimum and maximum of each group of values that shares a scale."""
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
        """The grid that spans these ranges, each first widened to hold zero exactly."""
        scale, zero_point = scale_and_zero_point(low, high, self.bounds, self.symmetric, min_scale)
        return Grid(self, scale, zero_point)

    def fit(self, values: np.ndarray, min_scale: ArrayLike = 0.0) -> Grid:
        """The grid that spans these values."""
        return self.grid(*self.extremes(values), min_scale)

    def __str__(self) -> str:
        groups = f"blocks of {self.block_size}" if self.granularity == "block" else f"per {self.granularity}"
        kind = "symmetric" if self.symmetric else "affine"
        return f"{self.dtype} {kind} {groups}" + (", reduced range" if self.reduce_range else "")


def scale_and_zero_point(
    low: ArrayLike, high: ArrayLike, bounds: tuple[int, int], symmetric: bool, min_scale: ArrayLike = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """A float32 scale and an int32 zero point that map [low, high] onto the codes within `bounds`."""
    below, above = -np.minimum(np.asarray(low, np.float64), 0), np.maximum(np.asarray(high, np.float64), 0)
    if not (np.isfinite(below).all() and np.isfinite(above).all()):
        raise CalibrantError("A range to quantize holds NaN or infinity. Check the values that it came from.")
    lowest, highest = bounds
    middle = 0 if lowest < 0 else highest // 2 + 1
    step = np.maximum(below, above) / (highest - middle) if symmetric else (below + above) / (highest - lowest)
    step = np.maximum(step, min_scale)
    step = np.where(step > 0, np.maximum(step, _SMALLEST_SCALE), 1.0)
    zero_point = np.full(step.shape, middle) if symmetric else np.clip(np.rint(below / step) + lowest, lowest, highest)
    return np.asarray(step, np.float32), np.asarray(zero_point, np.int32)
