"""Static int8 for linear layers, planned by the same code as ONNX models."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from calibrant.backends.torch.layers import fingerprint, linear_layers, matrix_of
from calibrant.backends.torch.product import Product
from calibrant.calibrators import Calibrator
from calibrant.errors import CalibrantError, warn
from calibrant.network.graph import Constant, Network, Op
from calibrant.planning.entries import ActivationPlan, LayerPlan
from calibrant.planning.planner import Planner
from calibrant.planning.recipe import Recipe, rule_set
from calibrant.stats import Statistics
from calibrant.stats.summary import as_float32
from calibrant.targets.pytorch import PYTORCH
from calibrant.torch.observer import tensor_name


class Int8Linear(torch.nn.Module):
    """A linear layer that multiplies 8-bit integers. `quantize_linear` makes these; they are for inference only."""

    codes: torch.Tensor
    gain: torch.Tensor
    offset: torch.Tensor
    scale: torch.Tensor
    zero_sum: torch.Tensor
    bias: torch.Tensor

    def __init__(self, layer: LayerPlan, given: ActivationPlan) -> None:
        super().__init__()
        assert layer.grid and layer.codes is not None and given.grid
        self.out_features, self.in_features = layer.codes.shape
        self._row_floor, self._row_magnitudes = given.row_floor, given.row_magnitudes
        step, zero = float(given.grid.scale), int(given.grid.zero_point) - 128
        gain = np.ones(self.in_features) if given.gain is None else given.gain
        self._step, self._product = step, Product()
        buffers = {
            "gain": gain / step,
            "offset": zero - (0 if given.shift is None else given.shift) * gain / step,
            "scale": layer.grid.scale * step,
            "bias": np.zeros(self.out_features) if layer.bias is None else layer.bias,
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))
        self.register_buffer("codes", torch.tensor(np.ascontiguousarray(layer.codes)))
        self.register_buffer("zero_sum", torch.tensor(layer.codes.sum(axis=1, dtype=np.int32) * np.int32(zero)))

    @property
    def weight(self) -> torch.Tensor:
        """An empty stand-in: parents ask a linear layer's weight for its type and device."""
        return _NoWeight(self.scale[:0])

    @torch.no_grad()
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows, peaks = input.reshape(-1, self.in_features).float(), None
        if self._row_floor is None:
            steps = torch.addcmul(self.offset, rows, self.gain)
        else:
            steps = rows * self.gain
            peaks = (
                (steps.abs() if self._row_magnitudes else steps)
                .amax(1, keepdim=True)
                .mul_(self._step)
                .clamp_(min=self._row_floor)
            )
            steps = torch.addcdiv(self.offset, steps, peaks, out=steps)
        sums = self._product(steps.round_().clamp_(-128, 127).to(torch.int8), self.codes).sub_(self.zero_sum).float()
        output = torch.addcmul(self.bias, sums if peaks is None else sums.mul_(peaks), self.scale, out=sums)
        return output.reshape(*input.shape[:-1], self.out_features).to(input.dtype)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._product = Product()  # the codes change in place
        super()._load_from_state_dict(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class _NoWeight(torch.Tensor):
    """Being a subclass, it also turns off the fused paths of PyTorch's transformer layers, which read weights."""


def quantize_linear(
    module: torch.nn.Module,
    stats: Statistics,
    *,
    method: Calibrator | str = "auto",
    exclude: str | Sequence[str] = (),
    static: bool = False,
) -> torch.nn.Module:
    """A copy in which linear layers are `Int8Linear`, from the statistics that `observe` gave.

    `exclude` takes globs of module names. `static` forbids the scales per row that "auto" gives hard inputs.
    """
    if stats.fingerprint and stats.fingerprint != fingerprint(module):
        raise CalibrantError(
            "The statistics come from another module or other weights. Pass those of observe(module, data)."
        )
    layers = {name or "self": layer for name, layer in linear_layers(module).items()}
    network = _network(module, layers)
    recipe = Recipe(method=method, row_scaling=not static).exclude(
        *([exclude] if isinstance(exclude, str) else exclude)
    )
    plan = Planner.of(network, rule_set(recipe), PYTORCH).with_statistics(stats).plan()
    inputs = {reader: activation for activation in plan.activations for reader in activation.readers or ()}
    replaced = {}
    for entry in plan.layers:
        if entry.name in inputs:
            layer: Any = layers[entry.name]
            replaced[id(layer)] = Int8Linear(entry, inputs[entry.name]).to(layer.weight.device)
    if left := [entry for entry in plan.layers if entry.name not in inputs and not entry.excluded]:
        warn(f"{len(left)} of {len(layers)} linear layers stay float, such as {left[0].name}: {left[0].reason}.")
    if not layers:
        warn(f"NOTHING WAS QUANTIZED: {type(module).__name__} has no linear layer.")
    return copy.deepcopy(module, replaced)


def _network(module: torch.nn.Module, layers: dict[str, torch.nn.Module]) -> Network:
    """Each layer stands alone: what lies between them is not known."""
    ops, constants = [], {}
    for name, layer in layers.items():
        constants[f"{name}.weight"] = Constant(matrix_of(layer).shape, True, partial(matrix_of, layer))
        if layer.bias is not None:
            constants[f"{name}.bias"] = Constant(matrix_of(layer).shape[:1], True, partial(as_float32, layer.bias))
        given = (
            tensor_name("" if layer is module else name, "input"),
            f"{name}.weight",
            f"{name}.bias" * (layer.bias is not None),
        )
        ops.append(Op(name, "Gemm", given, (f"{name}.output",), {"transB": 1}))
    inputs, outputs = tuple(op.inputs[0] for op in ops), tuple(op.outputs[0] for op in ops)
    return Network(ops, inputs, outputs, frozenset(outputs), frozenset(inputs + outputs), {}, constants, "")
