"""The product of two int8 matrices, by the kernel that is fast on each device."""

from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

# What CUDA's integer product needs of its matrices.
_CUDA_FEWEST_ROWS = 17
_CUDA_MULTIPLE = 8


def _lacks_vnni() -> bool:
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx2") and not features.get("avx512_vnni") and torch.backends.mkldnn.is_available())


# On such a CPU, `torch._int_mm` is a plain loop, many times slower than float.
PREFERS_ONEDNN = _lacks_vnni()


class _Packed(NamedTuple):
    """A matrix of codes in oneDNN's layout. It lasts as long as the codes, and is never saved."""

    version: int | None
    weight: Any


_packed = WeakIdKeyDictionary()


def int8_product(rows: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """`rows @ codes.T`, as int32 or float32."""
    if rows.is_cuda:
        return _padded_product(rows, codes)
    if 1 in codes.shape or not rows.numel():  # too thin for a kernel to pay
        return rows.int() @ codes.int().t()
    if rows.is_cpu and PREFERS_ONEDNN:
        return torch.ops.calibrant.onednn_product(rows, codes)
    return torch._int_mm(rows, codes.t())


def forget_packed(codes: torch.Tensor) -> None:
    """For codes that change without PyTorch counting it, as in inference mode."""
    _packed.pop(codes, None)


def _onednn_product(rows: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    version = None if codes.is_inference() else codes._version
    if codes not in _packed or _packed[codes].version != version:
        _packed[codes] = _Packed(version, torch.ops.onednn.qlinear_prepack(codes, None))
    # oneDNN wants unsigned rows, so they get a zero point of 128. Scales of 1 leave the sums as they are.
    unsigned = rows.contiguous().view(torch.uint8) ^ 128
    scale = torch.ones(len(codes), dtype=torch.float32)
    zero_point = torch.zeros(len(codes), dtype=torch.int64)
    return torch.ops.onednn.qlinear_pointwise(
        unsigned, 1.0, 128, _packed[codes].weight, scale, zero_point, None, 1.0, 0, torch.float32, "none", [], ""
    )


def _empty_product(rows: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    return rows.new_empty((rows.shape[0], codes.shape[0]), dtype=torch.float32)


# torch.compile and torch.export cannot trace packed weights, but they keep a registered operator as one call.
torch.library.define("calibrant::onednn_product", "(Tensor rows, Tensor codes) -> Tensor")
torch.library.impl("calibrant::onednn_product", "cpu", _onednn_product)
torch.library.register_fake("calibrant::onednn_product", _empty_product)


def _padded_product(rows: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    count = len(rows)
    outputs, width = codes.shape
    more_columns = -width % _CUDA_MULTIPLE
    more_outputs = -outputs % _CUDA_MULTIPLE
    rows = torch.nn.functional.pad(rows, (0, more_columns, 0, max(_CUDA_FEWEST_ROWS - count, 0)))
    if more_columns or more_outputs:
        codes = torch.nn.functional.pad(codes, (0, more_columns, 0, more_outputs))
    return torch._int_mm(rows, codes.t())[:count, :outputs]
