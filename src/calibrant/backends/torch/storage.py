"""Stores a module's tensor as codes and scales, and turns it back into floats whenever it is read.

The tensor is seen as a matrix, whose rows lie along one of its axes:

    matrix = (codes - zero_point) * scale * gain

`scale` and `zero_point` have one value, one for each row, or one for each block of a row. Only weights that were tuned
to data have a `gain`, with one value for each column.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from calibrant.backends.torch.layers import output_axis
from calibrant.core.numerics import Grid
from calibrant.core.numerics.formats import NumberFormat
from calibrant.errors import CalibrantError


class Holder(NamedTuple):
    """A module, and the name under which it holds a tensor."""

    module: nn.Module
    attribute: str


class Dequantize(nn.Module):
    """The parametrization that turns codes into the floats of a tensor such as `like`."""

    scale: torch.Tensor
    zero_point: torch.Tensor
    gain: torch.Tensor | None
    block_size: torch.Tensor | None  # so that a state with other blocks can be refused

    def __init__(self, grid: Grid, like: torch.Tensor, row_axis: int, tuned_row_axis: int) -> None:
        super().__init__()
        scheme = grid.scheme
        self._shape = like.shape
        self._dtype = like.dtype
        self._row_axis = row_axis
        self._tuned_row_axis = tuned_row_axis
        self._block = scheme.block_size if scheme.granularity == "block" else None
        self._bits = scheme.format.bits
        self._is_signed = scheme.format.signed
        rows = len(grid.scale) if grid.scale.ndim else 1
        zero_type = np.int8 if scheme.format.is_float else scheme.format.storage
        self.register_buffer("scale", torch.tensor(grid.scale.reshape(rows, -1)))
        self.register_buffer("zero_point", torch.tensor(grid.zero_point.reshape(rows, -1).astype(zero_type)))
        self.register_buffer("gain", None)
        self.register_buffer("block_size", torch.tensor(self._block) if self._block else None)

    def forward(self, codes: torch.Tensor) -> torch.Tensor:
        axis = self._row_axis if self.gain is None else self._tuned_row_axis
        rows_first = (*self._shape[axis : axis + 1], *self._shape[:axis], *self._shape[axis + 1 :])
        columns = self._shape.numel() // len(codes)
        scale = self.scale
        zero_point = self.zero_point.float()
        if self._block:
            scale = scale.repeat_interleave(self._block, 1)[:, :columns]
            zero_point = zero_point.repeat_interleave(self._block, 1)[:, :columns]
        matrix = (self._unpacked(codes)[:, :columns].float() - zero_point) * scale
        if self.gain is not None:
            matrix = matrix * self.gain
        values = matrix.reshape(rows_first)
        if axis:
            values = values.movedim(0, axis)
        # `module.half()` shows only in the scale.
        return values.to(self._dtype if self.scale.dtype == torch.float32 else self.scale.dtype)

    def _unpacked(self, codes: torch.Tensor) -> torch.Tensor:
        """The inverse of `NumberFormat.pack`. Shifting a code to the top of its byte and back extends its sign."""
        if self._bits >= 8:
            return codes
        packed = codes if self._is_signed else codes.view(torch.uint8)
        spare = 8 - self._bits
        slots = [(packed << (spare - start)) >> spare for start in range(0, spare + 1, self._bits)]
        return torch.stack(slots, dim=-1).flatten(1)

    def adopt_layout(self, stored: Any, state: dict[str, Any], prefix: str) -> None:
        """Make room for a state that was tuned to data when this tensor was not, or the other way round.

        It runs just before `stored`, the list of parametrizations that holds the codes, loads its state.
        """
        codes = state.get(f"{prefix}original")
        own = {name: state.get(f"{prefix}0.{name}") for name in ("scale", "zero_point", "gain", "block_size")}
        if codes is None or own["scale"] is None:
            return
        has_other_blocks = own["block_size"] is not None and int(own["block_size"]) != self._block
        if has_other_blocks or not (codes.dtype == stored.original.dtype or stored.original.is_floating_point()):
            raise CalibrantError(
                f"{prefix}original was saved with another scheme. Load it into a module quantized with that scheme."
            )
        if self._block:
            state.setdefault(f"{prefix}0.block_size", self.block_size)  # the first release did not save it
        if (own["gain"] is None) == (self.gain is None):
            return
        device = self.scale.device
        self.gain = None if own["gain"] is None else torch.empty_like(own["gain"], device=device)
        if self._row_axis != self._tuned_row_axis:
            stored.original = torch.empty_like(codes, device=device)
            self.scale = self.scale.new_empty(own["scale"].shape)
            self.zero_point = self.zero_point.new_empty(own["scale"].shape)


def store(holders: Sequence[Holder], grid: Grid, codes: np.ndarray, row_axis: int, gain: np.ndarray | None) -> None:
    """Replace a tensor that these modules share.

    Without a gain, the rows of `codes` lie along the tensor's `row_axis`. With one, they are a linear layer's outputs.
    """
    first = holders[0]
    like = getattr(first.module, first.attribute)
    dequantize = Dequantize(grid, like, row_axis, output_axis(first.module))
    if gain is not None:
        dequantize.gain = torch.tensor(gain)
    dequantize.to(like.device)
    tensor = _as_tensor(codes, grid.scheme.format).to(like.device)
    for module, attribute in holders:
        delattr(module, attribute)
        module.register_buffer(attribute, tensor)
        parametrize.register_parametrization(module, attribute, dequantize, unsafe=True)
        module.get_submodule(f"parametrizations.{attribute}").register_load_state_dict_pre_hook(_adopt_layout)


def check_format(number: NumberFormat) -> None:
    """Refuse a format that PyTorch has no type to compute with."""
    if number.is_float and (number.bits < 8 or _torch_type(number) is None):
        raise CalibrantError(f"PyTorch cannot compute with {number.name} weights. Choose an integer format, or fp8.")


def _adopt_layout(stored: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    stored[0].adopt_layout(stored, state, prefix)


def _as_tensor(codes: np.ndarray, number: NumberFormat) -> torch.Tensor:
    packed = np.ascontiguousarray(number.pack(codes))
    if number.is_float:
        return torch.tensor(packed.view(np.uint8)).view(_torch_type(number))
    return torch.tensor(packed)


def _torch_type(number: NumberFormat) -> Any:
    return getattr(torch, np.dtype(number.element_type).name, None)
