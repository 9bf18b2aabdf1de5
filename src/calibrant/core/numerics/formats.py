"""The number formats that a tensor can be stored in. Each rounds and packs its own codes.

A *code* is the stored number; it stands for the value `(code - zero_point) * scale`. A new integer or float format is
one more entry in `FORMATS`: its width and its range are read from its NumPy type.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar

import ml_dtypes
import numpy as np

from calibrant.errors import choose


@dataclass(frozen=True)
class NumberFormat(ABC):
    """A way to store codes.

    Args:
        name: What recipes and flags call it.
        element_type: NumPy's type for the codes in a written model.
        opset: The first ONNX opset whose DequantizeLinear takes the format per channel.
    """

    name: str
    element_type: type
    opset: int

    is_float: ClassVar[bool]

    @property
    @abstractmethod
    def bits(self) -> int:
        """The width of a code."""

    @property
    @abstractmethod
    def lowest(self) -> int:
        """The lowest code."""

    @property
    @abstractmethod
    def highest(self) -> int:
        """The highest code."""

    @property
    def signed(self) -> bool:
        """Whether there are negative codes."""
        return self.lowest < 0

    @property
    def storage(self) -> type:
        """NumPy's type for the codes while they are worked on. Each takes at least a byte until it is packed."""
        return self.element_type

    @property
    def working_type(self) -> type:
        """The float type in which values are divided by their scale. float32 cannot hold every int32."""
        return np.float64 if self.bits > 16 else np.float32

    @abstractmethod
    def bounds(self, *, narrow: bool, reduce_range: bool) -> tuple[int, int]:
        """The lowest and highest code in use.

        Args:
            narrow: Leave the lowest integer code unused.
            reduce_range: Give up one bit of an integer code.
        """

    @abstractmethod
    def round(self, steps: np.ndarray, zero_point: np.ndarray, bounds: tuple[int, int]) -> np.ndarray:
        """The nearest codes, as ONNX's QuantizeLinear gives them: ties go to even, and the rest saturates.

        Args:
            steps: Values divided by their scale, of `working_type`. They are overwritten.
            zero_point: The code that stands for zero; it broadcasts against `steps`.
            bounds: The lowest and highest code to use.
        """

    def pack(self, codes: np.ndarray) -> np.ndarray:
        """The codes with no bits wasted.

        Codes narrower than a byte share int8 bytes along the last axis, the first in the lowest bits, and the end of
        each row is padded with zeros. Wider codes are returned as they are.

        Args:
            codes: An array of `storage`, with at least one axis.
        """
        per_byte = 8 // self.bits
        if per_byte <= 1:
            return codes
        padding = [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % per_byte)]
        return bit_fields(np.pad(codes.view(np.uint8), padding), self.bits, run=1).view(np.int8)


class IntegerFormat(NumberFormat):
    """Evenly spaced codes, with a zero point."""

    is_float = False

    @cached_property
    def bits(self) -> int:
        return ml_dtypes.iinfo(self.element_type).bits

    @cached_property
    def lowest(self) -> int:
        return int(ml_dtypes.iinfo(self.element_type).min)

    @cached_property
    def highest(self) -> int:
        return int(ml_dtypes.iinfo(self.element_type).max)

    @property
    def storage(self) -> type:
        if self.bits >= 8:
            return self.element_type
        # NumPy, Numba and PyTorch have no arithmetic on narrower integers.
        return np.int8 if self.signed else np.uint8

    def bounds(self, *, narrow: bool, reduce_range: bool) -> tuple[int, int]:
        lowest = self.lowest
        highest = self.highest
        if reduce_range:
            lowest //= 2
            highest //= 2
        if narrow:
            lowest += 1
        return lowest, highest

    def round(self, steps: np.ndarray, zero_point: np.ndarray, bounds: tuple[int, int]) -> np.ndarray:
        np.rint(steps, out=steps)
        steps += zero_point
        return np.clip(steps, *bounds, out=steps).astype(self.storage)


class FloatFormat(NumberFormat):
    """Codes that are small floats, and so lie closer together near zero. They are symmetric, with no zero point."""

    is_float = True

    @cached_property
    def bits(self) -> int:
        return ml_dtypes.finfo(self.element_type).bits

    @cached_property
    def lowest(self) -> int:
        return -self.highest

    @cached_property
    def highest(self) -> int:
        return int(ml_dtypes.finfo(self.element_type).max)

    def bounds(self, *, narrow: bool, reduce_range: bool) -> tuple[int, int]:
        return self.lowest, self.highest

    def round(self, steps: np.ndarray, zero_point: np.ndarray, bounds: tuple[int, int]) -> np.ndarray:
        # The cast rounds to nearest, but would turn a value beyond the range into NaN.
        return np.clip(steps, *bounds, out=steps).astype(self.storage)


FORMATS: dict[str, NumberFormat] = {
    entry.name: entry
    for entry in (
        IntegerFormat("int4", ml_dtypes.int4, opset=21),
        IntegerFormat("int8", np.int8, opset=13),
        IntegerFormat("uint8", np.uint8, opset=13),
        IntegerFormat("int16", np.int16, opset=21),
        IntegerFormat("uint16", np.uint16, opset=21),
        IntegerFormat("int32", np.int32, opset=13),
        FloatFormat("fp8", ml_dtypes.float8_e4m3fn, opset=19),
    )
}


def number_format(name: str) -> NumberFormat:
    """The format of this name, in any letter case."""
    return FORMATS[choose("number format", name, FORMATS)]


@cache
def float_levels(element_type: type) -> np.ndarray:
    """The finite values of a float type of at most 8 bits, as ascending float32."""
    values = np.arange(2 ** ml_dtypes.finfo(element_type).bits, dtype=np.uint8).view(element_type).astype(np.float32)
    return np.unique(values[np.isfinite(values)]) + np.float32(0)  # which turns a negative zero into zero


def bit_fields(values: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Pack the lowest bits of each value into bytes, along the last axis.

    The values are cut into runs. The first run goes into the lowest bits of `run` bytes, the second into the bits above
    them, and so on until those bytes are full.

    Args:
        values: uint8, whose last axis fills a whole number of runs of bytes.
        bits: How many bits of each value to keep: 1, 2, 4 or 8.
        run: The number of neighbouring values that go into different bytes.
    """
    per_byte = 8 // bits
    leading = values.shape[:-1]
    runs = (values & (2**bits - 1)).reshape(*leading, -1, per_byte, run)
    packed = runs[..., 0, :].copy()
    for slot in range(1, per_byte):
        packed |= runs[..., slot, :] << (slot * bits)
    return packed.reshape(*leading, -1)
