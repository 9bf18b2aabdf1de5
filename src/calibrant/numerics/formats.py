"""The number formats that a tensor can be stored in."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from calibrant.errors import choose


@dataclass(frozen=True)
class NumberFormat:
    name: str
    bits: int
    lowest: int
    highest: int
    storage: type  # NumPy's type for the codes; 4-bit codes take a byte each until they are written to a model
    opset: int  # the first ONNX opset whose DequantizeLinear takes it per channel
    is_float: bool = False
    packed_type: type | None = None

    @property
    def element_type(self) -> type:
        """NumPy's type for the codes in a written model."""
        return self.packed_type or self.storage

    @property
    def signed(self) -> bool:
        return self.lowest < 0


FORMATS = {
    entry.name: entry
    for entry in (
        NumberFormat("int4", 4, -8, 7, np.int8, 21, packed_type=ml_dtypes.int4),
        NumberFormat("int8", 8, -128, 127, np.int8, 13),
        NumberFormat("uint8", 8, 0, 255, np.uint8, 13),
        NumberFormat("int16", 16, -32768, 32767, np.int16, 21),
        NumberFormat("uint16", 16, 0, 65535, np.uint16, 21),
        NumberFormat("int32", 32, -(2**31), 2**31 - 1, np.int32, 13),
        NumberFormat("fp8", 8, -448, 448, ml_dtypes.float8_e4m3fn, 19, is_float=True),
    )
}


def number_format(name: str) -> NumberFormat:
    return FORMATS[choose("number format", name, FORMATS)]
