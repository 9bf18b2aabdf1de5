"""Builds a checkpoint's module without its weights, and lends it those of one part at a time."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.core_model_loading import WeightConverter, dot_natural_key

from calibrant.backends.torch.fitting import check_config_fits
from calibrant.errors import CalibrantError, some_names
from calibrant.llm.checkpoint.device import Device
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.checkpoint.stacks import LoadingRules
from calibrant.support.memory import release_memory
from calibrant.support.parallel import parallel_map

_SECONDS_BETWEEN_TRIMS = 0.25  # each takes some milliseconds, and makes the next allocations slower

Read = Callable[[str], np.ndarray]
"""Gives a tensor by its name in the checkpoint: as the checkpoint has it, or as a written file does."""

Held = dict[str, torch.Tensor]
"""Keeps the parameters that were loaded, for the next time."""


@dataclass(frozen=True)
class _Conversion:
    """Stored tensors that transformers joins or splits as it loads them, such as the experts of a mixture."""

    converter: WeightConverter
    first_target: str
    stored: list[tuple[str, str]] = field(default_factory=list)  # names, each with the pattern that it matched


class Parameters:
    """The module, whose parameters take no memory and hold NaN, except while they are `loaded`."""

    def __init__(self, files: CheckpointFiles, device: Device) -> None:
        check_config_fits(files.folder, lambda: _empty_module(files))
        self._device = device
        self._trimmed_at = time.monotonic()
        self._shapes = files.shapes
        self.module = _empty_module(files)
        # A tied parameter has several names in the module, and is known here by the first.
        self._aliases: dict[str, list[str]] = {}
        first_names: dict[nn.Parameter, str] = {}
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            self._aliases.setdefault(first_names.setdefault(parameter, name), []).append(name)
        self._first_name = {alias: name for name, aliases in self._aliases.items() for alias in aliases}
        self._stored_names, self._conversions = _match(self.module, files.shapes)
        self._check(files)
        for name in self._aliases:
            self._release(name)
        for name, buffer in list(self.module.named_buffers(remove_duplicate=False)):
            placed = buffer.to(device.place)
            if name in self._stored_names:
                placed.copy_(device.tensor(files.read(self._stored_names[name])).reshape(buffer.shape))
            self._set(name, placed)

    def stored_name(self, name: str) -> str | None:
        """The checkpoint's name for a parameter, if it is stored just as the module has it."""
        aliases = self._aliases[self._first_name[name]] if name in self._first_name else []
        return next((self._stored_names[alias] for alias in aliases if alias in self._stored_names), None)

    def stacked_names(self, name: str, is_transposed: bool) -> list[tuple[str, ...]]:
        """For a stack that is joined from its experts' matrices as they are stored, each expert's names. Else none."""
        conversion = self._conversions.get(name)
        if conversion is None:
            return []
        patterns = conversion.converter.source_patterns
        kinds = [[stored for stored, matched in conversion.stored if matched == pattern] for pattern in patterns]
        kinds = [names for names in kinds if names]
        count, *sides = self.module.get_parameter(name).shape
        rows, columns = reversed(sides) if is_transposed else sides
        is_plain = all(
            len(names) == count and all(self._shapes[each] == (rows // len(kinds), columns) for each in names)
            for names in kinds
        )
        return list(zip(*kinds, strict=True)) if is_plain else []

    def names_in(self, part: str) -> set[str]:
        """The names of the parameters within a part of the module. The empty name stands for all of it."""
        parameters = self.module.get_submodule(part).named_parameters(prefix=part, remove_duplicate=False)
        return {self._first_name[name] for name, _ in parameters}

    @contextmanager
    def loaded(self, names: Collection[str], read: Read, held: Held | None = None) -> Iterator[None]:
        """These parameters have their values, in float32 on the device, for as long as the context lasts."""
        values = {} if held is None else held
        missing = [name for name in names if name not in values]
        try:
            values.update(zip(missing, parallel_map(lambda name: self._values(name, read), missing), strict=True))
            for name in names:
                self._assign(name, values[name])
            del values
            yield
        finally:
            for name in names:
                self._release(name)
            self._return_freed_memory()

    def _return_freed_memory(self) -> None:
        """Small tensors that last were allocated between the weights, and glibc would keep gigabytes of holes."""
        if time.monotonic() > self._trimmed_at + _SECONDS_BETWEEN_TRIMS:
            release_memory()
            self._trimmed_at = time.monotonic()

    def _values(self, name: str, read: Read) -> torch.Tensor:
        if stored := self.stored_name(name):
            return self._device.copy(read(stored)).float()
        conversion = self._conversions[name]
        converter = copy.deepcopy(conversion.converter)
        for stored, pattern in conversion.stored:
            converter.add_tensor(conversion.first_target, stored, pattern, self._device.copy(read(stored)))
        converted = converter.convert(conversion.first_target, model=self.module, config=self.module.config)[name]
        return converted[0] if isinstance(converted, list) else converted

    def _assign(self, name: str, values: torch.Tensor) -> None:
        parameter = nn.Parameter(values, requires_grad=False)
        for alias in self._aliases[name]:
            self._set(alias, parameter)

    def _set(self, name: str, tensor: torch.Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(self.module.get_submodule(owner), attribute, tensor)

    def _release(self, name: str) -> None:
        nothing = torch.tensor(math.nan, device=self._device.place)
        self._assign(name, nothing.expand(self.module.get_parameter(name).shape))

    def _check(self, files: CheckpointFiles) -> None:
        missing = [name for name in self._aliases if not self.stored_name(name) and name not in self._conversions]
        if missing:
            raise CalibrantError(
                f"{files.name} lacks {some_names(missing, 3)}, which {type(self.module).__name__} needs. "
                "Check that config.json belongs to these weights, and that all shards are there."
            )
        for name in self._aliases:
            stored = self.stored_name(name)
            shape = tuple(self.module.get_parameter(name).shape)
            if stored and files.shapes[stored] != shape:
                raise CalibrantError(
                    f"In {files.name}, {stored!r} has the shape {files.shapes[stored]}, but the config asks for "
                    f"{shape}. Check that config.json belongs to these weights."
                )


def _empty_module(files: CheckpointFiles) -> Any:
    """Parameters go to the meta device as they are made. Buffers, such as rotary frequencies, get their values."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"))

    # PyTorch's annotation leaves out the replacement that such a hook may return.
    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        module = files.auto_class.from_config(copy.deepcopy(files.config), dtype=torch.float32, trust_remote_code=False)
    return module.eval()


def _match(module: Any, stored_names: Collection[str]) -> tuple[Mapping[str, str], Mapping[str, _Conversion]]:
    """Where each parameter or buffer comes from: one stored tensor, or a conversion."""
    rules = LoadingRules(module)
    renamed: dict[str, str] = {}
    conversions: dict[str, _Conversion] = {}
    for stored in sorted(stored_names, key=dot_natural_key):
        name, pattern = rules.destination(stored)
        if not rules.has(name):
            continue
        if pattern is None:
            renamed[name] = stored
            continue
        conversion = conversions.setdefault(name, _Conversion(rules.converter(pattern), name))
        conversion.stored.append((stored, pattern))
        first, *others = conversion.converter.target_patterns
        conversions |= {name.replace(first, other): conversion for other in others}
    return renamed, conversions
