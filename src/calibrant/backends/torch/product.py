"""The product of two int8 matrices, by the kernel that is fast on each device."""

from functools import cache
from typing import Any

import torch

_CUDA_ROWS, _CUDA_MULTIPLE = 17, 8  # what its integer product needs


class Product:
    """Gives `rows @ codes.T`, as int32 or float32. It may keep a packed copy of the codes, which is never saved."""

    def __init__(self) -> None:
        self._codes: torch.Tensor | None = None
        self._packed: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Product, ()

    def __call__(self, rows: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        if rows.is_cuda:
            return _padded_product(rows, codes)
        if 1 in codes.shape or not rows.numel():  # too thin for a kernel to pay
            return rows.int() @ codes.int().t()
        if torch.compiler.is_compiling() or not (rows.is_cpu and _lacks_vnni()):
            return torch._int_mm(rows, codes.t())
        # There `_int_mm` is a plain loop, many times slower than float.
        if self._codes is not codes:
            self._packed, self._codes = torch.ops.onednn.qlinear_prepack(codes, None), codes
        unsigned = rows.contiguous().view(torch.uint8) ^ 128
        scale, zero = torch.ones(len(codes), dtype=torch.float32), torch.zeros(len(codes), dtype=torch.int64)
        sums: torch.Tensor = torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, self._packed, scale, zero, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return sums


@cache
def _lacks_vnni() -> bool:
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx2") and not features.get("avx512_vnni") and torch.backends.mkldnn.is_available())


def _padded_product(rows: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    (count, width), outputs = rows.shape, len(codes)
    rows = torch.nn.functional.pad(rows, (0, -width % _CUDA_MULTIPLE, 0, max(_CUDA_ROWS - count, 0)))
    if width % _CUDA_MULTIPLE or outputs % _CUDA_MULTIPLE:
        codes = torch.nn.functional.pad(codes, (0, -width % _CUDA_MULTIPLE, 0, -outputs % _CUDA_MULTIPLE))
    return torch._int_mm(rows, codes.t())[:count, :outputs]
