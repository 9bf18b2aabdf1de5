"""`Quantizer`: a mapper over a module's tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from calibrant.backends.torch.copying import copy_of, with_settled_weights
from calibrant.backends.torch.layers import (
    TABLES,
    check_module,
    has_usual_weight,
    linear_layers,
    other_matrices,
    python_parts,
    warn_of_scripted_parts,
    weight_computed_by,
)
from calibrant.backends.torch.storage import Holder, check_format, store
from calibrant.core.calibrators import Calibrator, as_calibrator
from calibrant.core.numerics import Scheme
from calibrant.data import Data
from calibrant.errors import CalibrantError, some_names, warn
from calibrant.torch.matrix import as_matrix, as_tensor, calibrated_grid, matrix_scheme, row_axis
from calibrant.torch.tuning import TunedWeight, tune

Filter = Callable[[str, torch.Tensor], bool]


@dataclass(frozen=True, eq=False)
class _Stored:
    """A parameter or buffer. A tied one has several names and holders."""

    tensor: torch.Tensor
    names: list[str]
    holders: list[Holder]

    @property
    def name(self) -> str:
        return self.names[0]


class Quantizer:
    """Quantizes a module's tensors one by one. A subclass can override the three `map_` methods.

    Args:
        calibration: A calibrator or its name. It chooses the range of each group of values that shares a scale.
        scheme: The number format, and which values share a scale.
    """

    def __init__(self, calibration: Calibrator | str, scheme: Scheme) -> None:
        if not isinstance(scheme, Scheme):
            raise CalibrantError(f"scheme must be a Scheme, such as Scheme('int8', symmetric=True), not {scheme!r}.")
        self.calibration = as_calibrator(calibration)
        self.scheme = scheme

    def map_float(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """The nearest values on the scheme's grid, in the tensor's own type.

        Args:
            name: The tensor's name in the module.
            tensor: Its values.
        """
        if not tensor.numel():
            return tensor
        matrix = as_matrix(name, tensor, self.scheme)
        grid = calibrated_grid(name, matrix, self.calibration, self.scheme)
        return as_tensor(grid.snap(matrix), tensor, self.scheme)

    def map_int(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """What the copy holds in place of an integer tensor: the tensor itself.

        Args:
            name: The tensor's name in the module.
            tensor: Its values.
        """
        return tensor

    def map_bool(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """What the copy holds in place of a boolean tensor: the tensor itself.

        Args:
            name: The tensor's name in the module.
            tensor: Its values.
        """
        return tensor

    def quantize_weights(self, module: nn.Module, filter: Filter | None = None, *, data: Any = None) -> nn.Module:
        """A copy that stores codes and scales, and computes in float. Tied weights stay tied.

        What an overriding `map_float` returns off the grid is stored as it is.

        Args:
            module: It is left unchanged.
            filter: Gets each float parameter's name and the parameter, and says whether to quantize it. By default
                the weights of linear, convolution and embedding layers are.
            data: Samples: a path, an iterable of batches, or `Data`. Linear layers are then tuned to them with AWQ,
                a clipping search and GPTQ, in place of `calibration` and `map_float`.
        """
        check_module(module)
        check_format(self.scheme.format)
        copied = copy_of(with_settled_weights(module))
        everything = _stored_tensors(copied)
        chosen = [stored for stored in everything if _is_chosen(stored, filter)]
        warn_of_scripted_parts(copied)
        if filter is None:
            for message in _what_stays_float(copied):
                warn(message)
        if not chosen:
            warn(f"NOTHING WAS QUANTIZED: no parameter of {type(module).__name__} passed the filter.")

        for stored in everything:
            if stored.tensor.dtype == torch.bool:
                stored.tensor.data = self.map_bool(stored.name, stored.tensor)
            elif not (stored.tensor.is_floating_point() or stored.tensor.is_complex()):
                stored.tensor.data = self.map_int(stored.name, stored.tensor)
        tuned = {} if data is None else self._tuned(copied, chosen, Data.of(data))
        for stored in chosen:
            if stored in tuned:
                grid, codes, gain = tuned[stored]
                store(stored.holders, grid, codes, row_axis(stored.tensor, self.scheme), gain)
            else:
                self._store_mapped(stored)
        return copied

    def _tuned(self, module: nn.Module, chosen: Sequence[_Stored], data: Data) -> dict[_Stored, TunedWeight]:
        # A tied weight serves another layer too, so it cannot be tuned to one.
        untied = {stored.holders[0]: stored for stored in chosen if len(stored.holders) == 1}
        layers = {name: layer for name, layer in linear_layers(module).items() if Holder(layer, "weight") in untied}
        weight_of = {layer: untied[Holder(layer, "weight")] for layer in layers.values()}
        for stored in weight_of.values():
            as_matrix(stored.name, stored.tensor, self.scheme)  # refuses NaN before the long work starts

        tunable = set(weight_of.values())
        if nearest := [stored.names[-1] for stored in chosen if stored not in tunable and not _is_table(stored)]:
            warn(
                f"Only plain linear layers with a weight of their own are tuned to the data, so {some_names(nearest)} "
                "are rounded to nearest. Leave them out with a filter if that costs much."
            )
        tuned = tune(module, layers, matrix_scheme(self.scheme), data)
        return {weight_of[layer]: weight for layer, weight in tuned.items()}

    def _store_mapped(self, stored: _Stored) -> None:
        name = stored.name
        tensor = stored.tensor
        axis = row_axis(tensor, self.scheme)
        matrix = as_matrix(name, tensor, self.scheme)
        if getattr(self.map_float, "__func__", None) is Quantizer.map_float:
            grid = calibrated_grid(name, matrix, self.calibration, self.scheme)
            store(stored.holders, grid, grid.quantize(matrix), axis, None)
            return

        # An override may return values on the tensor's grid, on a grid of their own, or on none.
        mapped = self.map_float(name, tensor.detach())
        mapped_matrix = as_matrix(name, mapped, self.scheme)
        for values in (matrix, mapped_matrix):
            grid = calibrated_grid(name, values, self.calibration, self.scheme)
            codes = grid.quantize(mapped_matrix)
            if torch.equal(as_tensor(grid.dequantize(codes), tensor, self.scheme), mapped):
                store(stored.holders, grid, codes, axis, None)
                return
        tensor.data = mapped


def _stored_tensors(module: nn.Module) -> list[_Stored]:
    found: dict[torch.Tensor, _Stored] = {}
    for prefix, part in python_parts(module):
        parameters = part.named_parameters(recurse=False, remove_duplicate=False)
        buffers = part.named_buffers(recurse=False, remove_duplicate=False)
        for attribute, tensor in (*parameters, *buffers):
            stored = found.setdefault(tensor, _Stored(tensor, [], []))
            stored.names.append(f"{prefix}.{attribute}" if prefix else attribute)
            stored.holders.append(Holder(part, attribute))
    return list(found.values())


def _is_chosen(stored: _Stored, filter: Filter | None) -> bool:
    tensor = stored.tensor
    if not (isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and tensor.numel()):
        return False
    if filter:
        return any(filter(name, tensor) for name in stored.names)
    return any(attribute == "weight" and has_usual_weight(module) for module, attribute in stored.holders)


def _is_table(stored: _Stored) -> bool:
    """Its rows are only looked up, so the nearest codes are the best."""
    return all(isinstance(holder.module, TABLES) for holder in stored.holders)


def _what_stays_float(module: nn.Module) -> Iterator[str]:
    names_by_cause: dict[str, list[str]] = {}
    for name, part in python_parts(module):
        if has_usual_weight(part) and (cause := weight_computed_by(part)):
            names_by_cause.setdefault(cause, []).append(name or type(part).__name__)
    for cause, names in names_by_cause.items():
        yield (
            f"The weights of {some_names(names)} are left as they are, because {cause} computes them for each call. "
            "To have them quantized, first remove it with the function for that in torch.nn.utils."
        )
    if others := other_matrices(module):
        yield f"Only the usual layers' weights are quantized, so {some_names(others)} stay float. Give a filter."
