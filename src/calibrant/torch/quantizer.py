"""`Quantizer`: a mapper over a module's tensors."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from calibrant.algorithms import low_bit
from calibrant.backends.torch.calling import Caller
from calibrant.backends.torch.grams import grams_in_groups
from calibrant.backends.torch.layers import is_transposed_linear, linear_layers, matrix_of
from calibrant.backends.torch.storage import store
from calibrant.calibrators import Calibrator, MinMax, as_calibrator, checked_range
from calibrant.data import Data
from calibrant.errors import CalibrantError, warn
from calibrant.numerics import Grid, Scheme
from calibrant.stats import ActivationStats
from calibrant.stats.summary import as_float32

_WEIGHTED = (nn.Linear, nn.modules.conv._ConvNd, nn.Embedding, nn.EmbeddingBag)

Holders = list[tuple[nn.Module, str]]


class Quantizer:
    """`calibration` chooses the range of each group of values that `scheme` gives a scale."""

    def __init__(self, calibration: Calibrator | str, scheme: Scheme) -> None:
        if not isinstance(scheme, Scheme):
            raise CalibrantError(f"scheme must be a Scheme, such as Scheme('int8', symmetric=True), not {scheme!r}.")
        self.calibration = as_calibrator(calibration)
        self.scheme = scheme

    def map_float(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """The values on the scheme's grid, in the tensor's own type."""
        if not tensor.numel():
            return tensor
        matrix = self._matrix(name, tensor)
        return self._like(tensor, self._grid(name, matrix).snap(matrix))

    def map_int(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def map_bool(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def quantize_weights(
        self, module: nn.Module, filter: Callable[[str, torch.Tensor], bool] | None = None, *, data: Any = None
    ) -> nn.Module:
        """A copy that stores integers and scales, and computes in float.

        `filter(name, parameter)` picks the parameters; by default, the weights of linear, convolution and embedding
        layers. What an overriding `map_float` returns off the grid is stored as it is. With `data`, linear layers
        get AWQ, clipping search and GPTQ instead of `map_float`.
        """
        copied = copy.deepcopy(module)
        holders: dict[torch.Tensor, Holders] = defaultdict(list)
        names: dict[torch.Tensor, str] = {}
        chosen: dict[torch.Tensor, None] = {}
        for prefix, part in copied.named_modules():
            own = [*part.named_parameters("", False, False), *part.named_buffers("", False, False)]
            for attribute, tensor in own:
                name = f"{prefix}.{attribute}" if prefix else attribute
                holders[tensor].append((part, attribute))
                names.setdefault(tensor, name)
                usual = attribute == "weight" and (isinstance(part, _WEIGHTED) or is_transposed_linear(part))
                if (
                    isinstance(tensor, nn.Parameter)
                    and tensor.is_floating_point()
                    and tensor.numel()
                    and (filter(name, tensor) if filter else usual)
                ):
                    chosen[tensor] = None
        if not chosen:
            warn(f"NOTHING WAS QUANTIZED: no parameter of {type(module).__name__} passed the filter.")
        for tensor in (tensor for tensor in holders if not (tensor.is_floating_point() or tensor.is_complex())):
            tensor.data = (self.map_bool if tensor.dtype == torch.bool else self.map_int)(names[tensor], tensor)
        if data is not None:
            # A tied weight serves another layer too, so it cannot be tuned to one.
            alone = {holders[tensor][0]: tensor for tensor in chosen if len(holders[tensor]) == 1}
            layers = [layer for layer in linear_layers(copied).values() if (layer, "weight") in alone]
            for layer in self._compress(copied, layers, Data.of(data)):
                del chosen[alone[layer, "weight"]]
        for tensor in chosen:
            self._replace(names[tensor], tensor, holders[tensor])
        return copied

    def _compress(self, module: nn.Module, layers: list[nn.Module], data: Data) -> Iterator[nn.Module]:
        """Yields the layers that the data reached."""
        caller, scheme = Caller.of(module, data), self._matrix_scheme
        batches = list(caller.batches())
        for layer, gram in grams_in_groups(module, layers, caller, batches):
            matrix = matrix_of(layer)
            gain = low_bit.input_gain([matrix], gram, scheme)
            grid, codes = low_bit.compress(matrix, gram, scheme, gain)
            store([(layer, "weight")], codes, grid, int(is_transposed_linear(layer)), gain)
            yield layer

    def _replace(self, name: str, tensor: torch.Tensor, holders: Holders) -> None:
        mapped = self.map_float(name, tensor.detach())
        for basis in (tensor, mapped):
            grid = self._grid(name, self._matrix(name, basis))
            codes = grid.quantize(
                self._matrix(name, mapped if type(self).map_float is not Quantizer.map_float else tensor)
            )
            if torch.equal(self._like(tensor, grid.dequantize(codes)), mapped):
                store(holders, codes, grid, self._row_axis(tensor))
                return
        tensor.data = mapped

    @property
    def _matrix_scheme(self) -> Scheme:
        return replace(self.scheme, axis=1 if self.scheme.granularity == "block" else 0)

    def _row_axis(self, tensor: torch.Tensor) -> int:
        """Blocks are cut from all the other axes together, so that small kernels do not get tiny ones."""
        if self.scheme.granularity == "tensor" or tensor.ndim < 2:
            return 0
        if not -tensor.ndim <= self.scheme.axis < tensor.ndim:
            raise CalibrantError(
                f"A tensor of shape {tuple(tensor.shape)} has no axis {self.scheme.axis}. Choose another."
            )
        axis = self.scheme.axis % tensor.ndim
        return axis if self.scheme.granularity == "channel" else int(axis == 0)

    def _matrix(self, name: str, tensor: torch.Tensor) -> np.ndarray:
        values = as_float32(tensor)
        if not np.isfinite(values).all():
            raise CalibrantError(f"{name} holds NaN or infinity, so it has no range. Repair it, or filter it out.")
        axis = self._row_axis(tensor)
        return (
            np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1) if values.ndim > 1 else values.reshape(1, -1)
        )

    def _like(self, tensor: torch.Tensor, matrix: np.ndarray) -> torch.Tensor:
        values, axis = torch.from_numpy(matrix).to(tensor), self._row_axis(tensor)
        return values.reshape(tensor.movedim(axis, 0).shape).movedim(0, axis) if tensor.ndim else values.reshape(())

    def _grid(self, name: str, matrix: np.ndarray) -> Grid:
        scheme = self._matrix_scheme
        if type(self.calibration) is MinMax:
            return scheme.fit(matrix)
        width = scheme.block_size if scheme.granularity == "block" else matrix.shape[1]
        groups = (
            [matrix]
            if scheme.granularity == "tensor"
            else [row[at : at + width] for row in matrix for at in range(0, len(row), width)]
        )
        ranges = []
        for values in groups:
            stats = ActivationStats()
            stats.update(values)
            ranges.append(checked_range(self.calibration, stats, replace(scheme, granularity="tensor"), name))
        low, high = np.array(ranges).T.reshape(2, *scheme.extremes(matrix)[0].shape)
        return scheme.grid(low, high)
