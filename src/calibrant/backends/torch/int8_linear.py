"""`Int8Linear`: a linear layer that multiplies 8-bit integers.

    steps  = round(x * gain / peak + offset), kept within -128 to 127
    output = (steps @ codes.T - zero_sum) * peak * scale + bias + correction

`gain` and `offset` put the input on its grid, with the plan's smoothing folded in. `peak` is 1, or with row scaling the
largest value of each row. `correction` is what the plan adds to the float layer's bias.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from calibrant.backends.torch.layers import is_transposed_linear
from calibrant.backends.torch.lazy_weight import LazyWeight
from calibrant.backends.torch.product import forget_packed, int8_product
from calibrant.errors import warn
from calibrant.graph.planning.entries import ActivationPlan, LayerPlan

# 16-bit floats would underflow on these.
_ALWAYS_FLOAT32 = ("gain", "offset", "scale", "correction", "row_scaling")


class Int8Linear(nn.Module):
    """A linear layer that multiplies 8-bit integers, for inference only. `quantize_linear` makes these.

    Args:
        layer: The plan's entry for the layer.
        given: The plan's entry for its input.
    """

    codes: torch.Tensor
    gain: torch.Tensor
    offset: torch.Tensor
    scale: torch.Tensor
    zero_sum: torch.Tensor
    bias: torch.Tensor
    correction: torch.Tensor
    row_scaling: torch.Tensor  # the input's step; the lowest peak, or 0 for no peaks; 1 if peaks are magnitudes

    _is_transposed = False  # it replaces a layer whose weight is (inputs, outputs)

    def __init__(self, layer: LayerPlan, given: ActivationPlan) -> None:
        super().__init__()
        assert layer.grid and layer.codes is not None and given.grid
        self.out_features, self.in_features = layer.codes.shape
        step = float(given.grid.scale)
        zero_point = int(given.grid.zero_point) - 128  # the plan's grid is uint8, and the kernels take int8
        gain = np.ones(self.in_features) if given.gain is None else given.gain
        shift = 0 if given.shift is None else given.shift
        floats = {
            "gain": gain / step,
            "offset": zero_point - shift * gain / step,
            "scale": layer.grid.scale * step,
            "bias": np.zeros(self.out_features),
            "correction": np.zeros(self.out_features) if layer.bias is None else layer.bias,
            "row_scaling": [step, given.row_floor or 0.0, given.row_magnitudes],
        }
        for name, values in floats.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))
        self.register_buffer("codes", torch.tensor(np.ascontiguousarray(layer.codes)))
        self.register_buffer("zero_sum", torch.tensor(layer.codes.sum(axis=1, dtype=np.int32) * np.int32(zero_point)))
        self._read_row_scaling()

    @property
    def weight(self) -> torch.Tensor:
        """The float weight that the codes stand for. It cannot be changed, and is computed only if it is used."""
        if torch.compiler.is_compiling():
            return self._float_weight()
        shape = (self.in_features, self.out_features) if self._is_transposed else (self.out_features, self.in_features)
        return LazyWeight.of(self._float_weight, self.bias, shape)

    @torch.no_grad()
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Apply the layer.

        Args:
            input: Floats whose last axis has `in_features` values. The output has their type.
        """
        rows = input.reshape(-1, self.in_features).float()
        if self._row_floor is None:
            sums = self._sums(torch.addcmul(self.offset, rows, self.gain))
        else:
            steps = rows * self.gain
            sizes = steps.abs() if self._row_magnitudes else steps
            peaks = sizes.amax(1, keepdim=True).mul_(self._step).clamp_(min=self._row_floor)
            sums = self._sums(steps.div_(peaks).add_(self.offset)).mul_(peaks)
        output = torch.addcmul(self.bias + self.correction, sums, self.scale, out=sums)
        return output.reshape(*input.shape[:-1], self.out_features).to(input.dtype)

    def extra_repr(self) -> str:
        """The layer's sizes, for `print(module)`."""
        return f"in_features={self.in_features}, out_features={self.out_features}"

    def _sums(self, steps: torch.Tensor) -> torch.Tensor:
        rows = steps.round_().clamp_(-128, 127).to(torch.int8)
        return int8_product(rows, self.codes).sub_(self.zero_sum).float()

    def _float_weight(self) -> torch.Tensor:
        matrix = (self.codes * self.scale.reshape(-1, 1) * self.gain).to(self.bias.dtype)
        return matrix.t() if self._is_transposed else matrix

    def _read_row_scaling(self) -> None:
        """`forward` branches on Python values, since a compiler cannot branch on a tensor."""
        self._step, floor, magnitudes = self.row_scaling.tolist()
        self._row_floor = floor or None
        self._row_magnitudes = bool(magnitudes)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Int8Linear:
        """`to()` and `half()` come here."""
        before = {name: self.get_buffer(name) for name in _ALWAYS_FLOAT32}
        super()._apply(fn, recurse)
        for name, exact in before.items():
            if self.get_buffer(name).dtype != torch.float32:
                setattr(self, name, exact.to(self.codes.device))
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}bias" in state_dict and f"{prefix}row_scaling" not in state_dict:
            self._complete_first_release_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        forget_packed(self.codes)
        self._read_row_scaling()

    def _complete_first_release_state(self, state: dict[str, Any], prefix: str) -> None:
        """Its bias includes the correction, and it does not say whether rows are scaled."""
        bias = state[f"{prefix}bias"]
        state[f"{prefix}correction"] = bias - bias.to(self.bias.dtype)
        state[f"{prefix}row_scaling"] = self.row_scaling
        gain = state.get(f"{prefix}gain", self.gain).to(self.gain)
        if gain.shape == self.gain.shape and not torch.allclose(gain, self.gain, rtol=1e-3):
            warn(
                f"The state of {prefix.rstrip('.') or 'this layer'} does not say whether its rows are scaled, and it "
                "was calibrated otherwise than this module. Load it into one made from the same statistics."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "row_scaling"):  # pickled by the first release
            del self._product
            row_scaling = [self._step, self._row_floor or 0.0, self._row_magnitudes]
            self.register_buffer("row_scaling", torch.tensor(row_scaling, dtype=torch.float32, device=self.gain.device))
            self.register_buffer("correction", torch.zeros_like(self.bias, dtype=torch.float32))


def replacement_for(original: Any, layer: LayerPlan, given: ActivationPlan) -> Int8Linear:
    """An integer layer whose `weight` and `bias` look like those of the float one, for parents that read them."""
    made = Int8Linear(layer, given).to(original.weight)
    made._is_transposed = is_transposed_linear(original)
    if original.bias is not None:
        made.bias = original.bias.detach().clone()
        made.correction -= made.bias
    return made
