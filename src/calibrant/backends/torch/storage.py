"""Stores a module's tensor as integers and scales, and turns it back into floats when it is read."""

from __future__ import annotations

import numpy as np
import torch
from torch.nn.utils import parametrize

from calibrant.numerics import Grid


class Dequantize(torch.nn.Module):
    """The codes are a matrix of `rows` rows, in blocks of `block` columns; 4-bit ones come two to a byte."""

    scale: torch.Tensor
    zero_point: torch.Tensor
    gain: torch.Tensor | None

    def __init__(self, grid: Grid, like: torch.Tensor, axis: int, gain: np.ndarray | None) -> None:
        super().__init__()
        scheme = grid.scheme
        self._shape, self._axis, self._dtype = (
            like.movedim(axis, 0).shape if like.ndim else like.shape,
            axis,
            like.dtype,
        )
        self._block = scheme.block_size if scheme.granularity == "block" else None
        self._packed = scheme.format.bits == 4
        scale, zero_point = (part.reshape(len(part) if part.ndim else 1, -1) for part in (grid.scale, grid.zero_point))
        self.register_buffer("scale", torch.tensor(scale))
        self.register_buffer(
            "zero_point", torch.tensor(zero_point.astype(np.int8 if scheme.format.is_float else scheme.format.storage))
        )
        self.register_buffer("gain", None if gain is None else torch.tensor(gain))

    def forward(self, codes: torch.Tensor) -> torch.Tensor:
        if self._packed:
            codes = torch.stack([codes << 4 >> 4, codes >> 4], dim=-1).flatten(1)[:, : self._shape[1:].numel()]
        scale, zero_point = self.scale, self.zero_point.float()
        if self._block:
            scale, zero_point = (
                part.repeat_interleave(self._block, 1)[:, : codes.shape[1]] for part in (scale, zero_point)
            )
        values = (codes.float() - zero_point) * scale
        values = (values if self.gain is None else values * self.gain).reshape(self._shape)
        return (values.movedim(0, self._axis) if values.ndim else values).to(
            self._dtype if self.scale.dtype == torch.float32 else self.scale.dtype
        )


def store(
    holders: list[tuple[torch.nn.Module, str]], codes: np.ndarray, grid: Grid, axis: int, gain: np.ndarray | None = None
) -> None:
    """Replace a tensor that these modules share. `codes` is a matrix whose rows lie along the tensor's `axis`."""
    like = getattr(*holders[0])
    if grid.scheme.format.bits == 4:
        codes = np.pad(codes, [(0, 0), (0, codes.shape[1] % 2)])
        codes = (codes[:, ::2] & 15) | (codes[:, 1::2] << 4)
    codes = np.ascontiguousarray(codes)
    is_float = grid.scheme.format.is_float
    tensor = (torch.tensor(codes.view(np.uint8)).view(torch.float8_e4m3fn) if is_float else torch.tensor(codes)).to(
        like.device
    )
    reader = Dequantize(grid, like, axis, gain).to(like.device)
    for module, name in holders:
        delattr(module, name)
        module.register_buffer(name, tensor)
        parametrize.register_parametrization(module, name, reader, unsafe=True)
