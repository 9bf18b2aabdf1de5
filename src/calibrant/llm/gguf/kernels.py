"""How llama.cpp's kernels round a matrix's input, which depends on the matrix's type.

| The matrix | Its input |
| --- | --- |
| f16 or bf16 | The same type |
| Blocks of 32 | int8, with a float16 scale for each 32 values (Q8_0) |
| Blocks of 32 with an offset | The same, and each block's sum in float16 (Q8_1) |
| Blocks of 256 | int8, with a float32 scale for each 256 values (Q8_K) |

So a few large channels cost most under the last, and under the others a large input can overflow.
"""

from __future__ import annotations

import gguf
import torch

from calibrant.llm.container import InputRounding
from calibrant.llm.gguf.header import ggml_type

_LARGEST_CODE = 127
_SMALL_BLOCK = 32
_SUPERBLOCK = 256
_WITH_SUMS = ("q4_1", "q5_1")


def input_rounding(type_name: str) -> InputRounding | None:
    """That of a ggml type, by any writer."""
    block_size, _ = gguf.GGML_QUANT_SIZES[ggml_type(type_name)]
    if block_size == _SUPERBLOCK:
        return _q8_k
    if block_size > 1:
        return _q8_1 if type_name in _WITH_SUMS else _q8_0
    return {"f16": _f16, "bf16": _bf16}.get(type_name)


def _f16(inputs: torch.Tensor) -> torch.Tensor:
    return inputs.half().float()


def _bf16(inputs: torch.Tensor) -> torch.Tensor:
    return inputs.bfloat16().float()


def _q8_k(inputs: torch.Tensor) -> torch.Tensor:
    codes, scale = _in_int8(inputs, _SUPERBLOCK)
    return (codes * scale).reshape(inputs.shape)


def _q8_0(inputs: torch.Tensor) -> torch.Tensor:
    codes, scale = _in_int8(inputs, _SMALL_BLOCK)
    return (codes * _f16(scale)).reshape(inputs.shape)


def _q8_1(inputs: torch.Tensor) -> torch.Tensor:
    rounded = _q8_0(inputs).reshape(-1, _SMALL_BLOCK)
    sum_fits = _f16(rounded.sum(dim=1, keepdim=True)).isfinite()
    return torch.where(sum_fits, rounded, torch.nan).reshape(inputs.shape)


def _in_int8(inputs: torch.Tensor, block_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = inputs.reshape(-1, block_size)
    scale = blocks.abs().amax(dim=1, keepdim=True) / _LARGEST_CODE
    return (blocks / scale.clamp(min=torch.finfo(scale.dtype).tiny)).round_(), scale
