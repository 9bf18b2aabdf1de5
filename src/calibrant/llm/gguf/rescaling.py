"""Multiplies the rows of a packed matrix, by changing only the float16 numbers in each of its records."""

import gguf
import numpy as np

from calibrant.core.numerics.blocks import ScaledFormat, rounded_to
from calibrant.core.numerics.gguf_types import GGUF_TYPES
from calibrant.llm.gguf.header import ggml_type

_ENDING_IN_SCALES = ("q2_k", "q3_k", "q6_k")  # the other types begin with them


def has_float16_scales(type_name: str) -> bool:
    return type_name not in ("f16", "mxfp4")


def with_row_gains(packed: np.ndarray, type_name: str, gains: np.ndarray) -> np.ndarray:
    """`packed` has the bytes of each row."""
    number = GGUF_TYPES[type_name]
    assert isinstance(number, ScaledFormat)
    _, record_bytes = gguf.GGML_QUANT_SIZES[ggml_type(type_name)]
    records = packed.copy().view("<f2").reshape(len(packed), -1, record_bytes // 2)
    count = 1 + number.has_offset
    scales = records[..., -count:] if type_name in _ENDING_IN_SCALES else records[..., :count]
    scales[:] = rounded_to(np.float16, scales * gains[:, None, None])
    return records.view(np.uint8).reshape(packed.shape)
