"""Matches data with the arguments of a module's `forward`, and calls it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import tee
from typing import Any

import numpy as np
import torch

from calibrant.data import Batch, Data, Feed, InputSpec, batches
from calibrant.data.item import as_lazy
from calibrant.data.sources import items
from calibrant.errors import CalibrantError

_TOKENS = ("input_ids", "attention_mask", "token_type_ids")
_LABELS = ("labels", "label", "target", "targets", "start_positions", "end_positions")


@dataclass
class Caller:
    specs: list[InputSpec]
    positional: bool
    fixed: dict[str, Any]  # arguments that every call gets
    data: Data

    @classmethod
    def of(cls, module: torch.nn.Module, data: Data) -> Caller:
        parameters = inspect.signature(module.forward).parameters
        named = [p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        caller = cls([], False, {"use_cache": False} if "use_cache" in parameters else {}, data)
        guessed = _guessed_specs([p.name for p in named], data)
        first = next(items(caller._peek(), guessed), None)
        if first is None:
            raise CalibrantError(
                f"There are no samples in {data}. Give at least one batch, and about a hundred samples."
            )
        arrays = first.arrays
        arrays = arrays[0] if not isinstance(arrays, Mapping) and arrays and isinstance(arrays[0], Mapping) else arrays
        if isinstance(arrays, Mapping):
            given = _by_keyword(arrays, named, first.origin)
        else:
            given, caller.positional = _by_position(arrays, list(parameters.values()), first.origin), True
        # Readers of text and images go by the shapes of the inputs.
        shapes = {spec.name: spec.shape for spec in guessed if data.is_path or data.tokenizer is not None}
        for name, value in given.items():
            sample, shape = as_lazy(value, name, first.origin), shapes.get(name) or ()
            dtype = sample.read(0, 1).dtype
            fits = len(shape) == len(sample.shape) and all(
                a in (None, b) for a, b in zip(shape, sample.shape, strict=True)
            )
            caller.specs.append(
                InputSpec(name, dtype if dtype.kind in "iub" else np.dtype("f"), shape if fits else None)
            )
        return caller

    def batches(self, again: bool = False) -> Iterator[Batch]:
        """With `again`, what is read can be read once more, even from a generator."""
        return batches(self._peek() if again else self.data, self.specs)

    def tensors(self, module: torch.nn.Module, feed: Feed) -> list[torch.Tensor]:
        like = next((t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()), torch.zeros(0))
        tensors = (torch.tensor(feed[spec.name], device=like.device) for spec in self.specs)
        return [tensor.to(like.dtype) if tensor.is_floating_point() else tensor for tensor in tensors]

    def apply(self, module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> Any:
        if self.positional:
            return module(*tensors, **self.fixed)
        return module(**{spec.name: tensor for spec, tensor in zip(self.specs, tensors, strict=True)}, **self.fixed)

    def call(self, module: torch.nn.Module, feed: Feed, origin: str) -> Any:
        try:
            with evaluating(module):
                return self.apply(module, self.tensors(module, feed))
        except CalibrantError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            shapes = {name: array.shape for name, array in feed.items()}
            raise CalibrantError(f"{type(module).__name__} fails on {origin}, given {shapes}: {error}") from error

    def _peek(self) -> Data:
        if not isinstance(self.data.source, Iterator):
            return self.data
        kept, peeked = tee(self.data.source)
        self.data = replace(self.data, source=kept)
        return replace(self.data, source=peeked)


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Every part gets its own mode back afterwards."""
    modes = {part: part.training for part in module.modules()}
    try:
        for part in modes:
            part.training = False
        with torch.no_grad():
            yield
    finally:
        for part, training in modes.items():
            part.training = training


def _guessed_specs(names: list[str], data: Data) -> list[InputSpec]:
    if data.tokenizer is None:
        return [InputSpec(names[0] if names else "input", np.dtype(np.float32), (None, 3, None, None))]
    return [
        InputSpec(name, np.dtype(np.int64), (None, None)) for name in [n for n in _TOKENS if n in names] or names[:1]
    ]


def _by_keyword(arrays: Mapping[str, Any], parameters: list[inspect.Parameter], origin: str) -> dict[str, Any]:
    nested = {key: value for part in arrays.values() if isinstance(part, Mapping) for key, value in part.items()}
    flat = {
        key: value
        for key, value in {**nested, **arrays}.items()
        if not isinstance(value, Mapping) and key not in _LABELS
    }
    given = {p.name: flat[p.name] for p in parameters if p.name in flat}
    if not given and len(arrays) == len(flat) == 1 and parameters:
        return {parameters[0].name: next(iter(flat.values()))}
    missing = [p.name for p in parameters if p.default is p.empty and p.name not in given]
    if missing or not given:
        raise CalibrantError(
            f"{origin} has the keys {list(flat)}, but forward takes {missing or [p.name for p in parameters]}. "
            "Rename the keys, or give tuples in the order of its arguments."
        )
    return given


def _by_position(arrays: Sequence[Any], parameters: list[inspect.Parameter], origin: str) -> dict[str, Any]:
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = max(sum(p.name in names and p.default is p.empty for p in parameters), 1)
    if any(p.kind == p.VAR_POSITIONAL for p in parameters):
        names += [f"input_{index}" for index in range(len(names), len(arrays))]
    elif len(arrays) > required and len(as_lazy(arrays[-1], "label", origin).shape) <= 1:
        arrays = arrays[:-1]  # a label, which must not land in an optional argument
    return dict(zip(names, arrays, strict=False))
