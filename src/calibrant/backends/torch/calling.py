"""`Caller`: turns a module's batches into feeds of named arrays, and those back into calls of the module.

The jobs know only feeds. A caller notes where in the lists and dicts of the arguments each array lay, and whether
it was a tensor or a plain Python value.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from calibrant.backends.torch.binding import LABEL_NAMES, Binding, Path, part_at
from calibrant.backends.torch.nested import leaves, map_leaves
from calibrant.data import Data, Feed, InputSpec
from calibrant.data.item import Item, Lazy, as_lazy
from calibrant.data.sources import Converted, items, listing_of
from calibrant.errors import CalibrantError

_ARRAYS = (torch.Tensor, np.ndarray, np.generic, Lazy)
_PLAIN = (bool, int, float, str)


@dataclass(frozen=True, eq=False)
class Caller:
    """Made from the first batch. Every later batch must be laid out like it."""

    module: torch.nn.Module
    binding: Binding
    first: Mapping[str, Any]  # the first batch's arguments
    specs: tuple[InputSpec, ...]  # their innermost values that go through the feed; the others are constants
    plain: frozenset[str]  # those of the specs that `forward` gets as Python values
    unused: tuple[Path, ...]  # the first batch's other parts
    added: Mapping[str, Any] = field(default_factory=dict)  # keyword arguments that every call gets
    autocast: torch.dtype | None = None  # the owner's setting, which other threads do not inherit

    @classmethod
    def of(cls, module: torch.nn.Module, binding: Binding, item: Item, added: Mapping[str, Any]) -> Caller:
        first = binding.values(item)
        specs = []
        plain = set()
        for name, value in _named_leaves(first).items():
            is_array = isinstance(value, _ARRAYS) or (binding.lists_are_tensors and is_list_of_numbers(value))
            if is_array or _is_plain(value):
                specs.append(InputSpec(name, _feed_type(value, name, item.origin, is_array), None))
            if _is_plain(value) and not is_array:
                plain.add(name)
        device = _like(module).device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        unused = tuple(binding.unused(item))
        return cls(module, binding, first, tuple(specs), frozenset(plain), unused, added, autocast)

    def with_constants(self, names: Collection[str]) -> Caller:
        """A caller for which these plain values keep what they are in the first batch, and are no inputs."""
        specs = tuple(spec for spec in self.specs if spec.name not in names)
        return replace(self, specs=specs, plain=self.plain.difference(names))

    @property
    def is_flat(self) -> bool:
        """Whether each argument is one input."""
        return [spec.name for spec in self.specs] == [argument.name for argument in self.binding.arguments]

    def flat_data(self, data: Data) -> Data:
        """The same samples, with each input under its own name."""
        if self.is_flat and (data.tokenizer is not None or listing_of(data, self.specs)):
            return data
        source = _FlatItems(self, data)
        return replace(data, source=iter(source) if isinstance(data.source, Iterator) else source)

    def flat_item(self, item: Item) -> Item:
        """A batch as a dict of its inputs, beside its label and its other entries."""
        values = _named_leaves(self.binding.values(item))
        inputs = {spec.name for spec in self.specs}
        expected = _named_leaves(self.first)
        if values.keys() != expected.keys():
            raise CalibrantError(
                f"{item.origin} holds {list(values)}, but the first batch holds {list(expected)}. "
                "Give lists and dicts with the same entries in every batch."
            )
        for name in expected.keys() - inputs:
            if not _is_equal(values[name], expected[name]):
                raise CalibrantError(
                    f"{item.origin}: {name!r} is {values[name]!r}, but {expected[name]!r} in the first batch, and it "
                    "cannot vary. Give it as a tensor, or the same value in every batch."
                )
        unused = self.binding.unused(item)
        if new := [path for path in unused if path not in self.unused and path[-1] not in LABEL_NAMES]:
            raise CalibrantError(
                f"{item.origin} has the entry {new[0][-1]!r}, which the first batch lacks. Give it in all or none."
            )
        others: dict[str, Any] = {}
        for path in unused:
            others.setdefault(path[-1] if isinstance(path[-1], str) else "label", part_at(item.arrays, path))
        return replace(item, arrays=others | {name: values[name] for name in values if name in inputs})

    def tensors(self, feed: Feed) -> dict[str, torch.Tensor]:
        """New tensors on the module's device. Floats get the type of its weights."""
        like = _like(self.module)
        tensors = {}
        for spec in self.specs:
            if spec.dtype != object:
                tensor = torch.tensor(feed[spec.name], device=like.device)
                tensors[spec.name] = tensor.to(like.dtype) if tensor.is_floating_point() else tensor
        return tensors

    def inputs(self, feed: Feed) -> dict[str, Any]:
        """The feed as the module's owner gave it: tensors, and plain values."""
        return self.tensors(feed) | {name: feed[name].tolist() for name in self.plain}

    def apply(self, inputs: Mapping[str, Any]) -> Any:
        """Call the module with these inputs in their places."""

        def filled(name: str, first: Any) -> Any:
            value = inputs.get(name, first)
            return tuple(value) if isinstance(first, tuple) and isinstance(value, list) else value

        keywords = {name: map_leaves(filled, value, str(name), _is_leaf) for name, value in self.first.items()}
        if self.binding.in_one_dict:
            return self.module(keywords, **self.added)
        by_position = []
        for name in self.binding.positional:
            if name not in keywords:
                break
            by_position.append(keywords.pop(name))
        return self.module(*by_position, **{**self.added, **keywords})

    def call(self, inputs: Mapping[str, Any], origin: str) -> Any:
        """`apply`, without gradients, and with failures worded for the user. `origin` names the batch."""
        try:
            with torch.no_grad(), self._autocasting():
                return self.apply(inputs)
        except (CalibrantError, MemoryError):
            raise
        except Exception as error:  # a module raises whatever it likes
            given = {name: tuple(value.shape) if torch.is_tensor(value) else value for name, value in inputs.items()}
            raise CalibrantError(
                f"{type(self.module).__name__} fails on {origin}, given {given}: {type(error).__name__}: {error}"
            ) from error

    def _autocasting(self) -> AbstractContextManager[Any]:
        return torch.autocast(_like(self.module).device.type, self.autocast) if self.autocast else nullcontext()


@dataclass(frozen=True)
class _FlatItems(Converted):
    caller: Caller
    data: Data

    def __iter__(self) -> Iterator[Item]:
        return map(self.caller.flat_item, items(self.data, self.caller.specs))


def output_tensors(result: Any) -> dict[str, torch.Tensor]:
    """The tensors in what a module returns, by name."""
    return {name or "output": value for name, value in leaves(result) if isinstance(value, torch.Tensor)}


def input_names(name: str, value: Any) -> list[str]:
    """The names of the innermost values of one argument."""
    return list(_named_leaves({name: value}))


def holds_list_of_numbers(arguments: Mapping[str, Any]) -> bool:
    return any(map(is_list_of_numbers, _named_leaves(arguments).values()))


def is_list_of_numbers(value: Any) -> bool:
    return isinstance(value, list | tuple) and _is_plain(value) and not isinstance(_innermost(value), str)


def _named_leaves(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: leaf for key, value in arguments.items() for name, leaf in leaves(value, str(key), _is_leaf)}


def _is_leaf(value: Any) -> bool:
    return isinstance(value, _ARRAYS) or _is_plain(value)


def _is_plain(value: Any) -> bool:
    """A number or a text, or a list of only such."""
    if type(value) in (list, tuple):
        return bool(value) and all(map(_is_plain, value))
    return type(value) in _PLAIN


def _innermost(values: Sequence[Any]) -> Any:
    first = values[0]
    return _innermost(first) if isinstance(first, list | tuple) else first


def _is_equal(value: Any, other: Any) -> bool:
    return value is other or (type(value) is type(other) and (value == other) is True)


def _feed_type(value: Any, name: str, origin: str, is_array: bool) -> np.dtype:
    dtype = as_lazy(value, name, origin).read(0, 1).dtype
    if dtype.kind in "iub":
        return dtype
    if dtype.kind in "OU" and not is_array:
        return np.dtype(object)
    return np.dtype(np.float32 if is_array else np.float64)


def _like(module: torch.nn.Module) -> torch.Tensor:
    """A tensor of the module's device and float type."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point() and tensor.itemsize > 1:
            return tensor
    return torch.zeros(0)
