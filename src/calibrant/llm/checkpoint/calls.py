"""What decoder layers get and give, so that each can be called without the others.

Most hand on only the hidden states. Some also return a tensor that a later one gets as an argument, or leave it in a
dict that all of them get, as Gemma 4's do with keys and values. Such a tensor is *carried*: it travels with the hidden
states in a `State`, and a `Carried` stands in its place among the arguments.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, MutableMapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from calibrant.backends.torch.nested import leaves, map_leaves

HIDDEN = "hidden states"
_HIDDEN_KEYWORD = "hidden_states"

State = Mapping[str, Any]
"""What passes from one decoder layer to the next: `HIDDEN` and the carried values, as arrays or as tensors."""


class Carried(str):
    """The name of a carried tensor, in that tensor's place."""


class Interrupt(Exception):
    """Ends a module's call once it has computed all that is wanted."""


def first_output(result: Any) -> Any:
    """Decoder layers and their parts give a tensor, or a sequence that begins with it."""
    return result[0] if isinstance(result, tuple | list) else result


def with_first_output(like: Any, tensor: torch.Tensor | None) -> Any:
    """A result that is `like` but for this tensor."""
    return (tensor, *like[1:]) if isinstance(like, tuple | list) else tensor


def marked(value: Any, names: Mapping[int, Carried]) -> Any:
    """A copy of the containers, with the name of each of these tensors, given by their `id`, in its place."""
    return map_leaves(lambda _, leaf: names.get(id(leaf), leaf), value)


def carried_in(value: Any) -> list[Carried]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, Carried)]


@dataclass(frozen=True, eq=False)
class LayerArguments:
    """What a decoder layer gets besides the hidden states: masks, positions, carried tensors and the like."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    hidden_by_keyword: bool
    added: torch.Tensor | None = None  # to the hidden states on their way here, as Qwen3-VL adds more of an image

    @classmethod
    def split(cls, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, LayerArguments]:
        """The hidden states of a call, and the rest of it."""
        if args:
            return args[0], cls(args[1:], kwargs, hidden_by_keyword=False)
        others = {name: value for name, value in kwargs.items() if name != _HIDDEN_KEYWORD}
        return kwargs.get(_HIDDEN_KEYWORD), cls((), others, hidden_by_keyword=True)

    def run(self, layer_module: nn.Module, state: State, gives: Mapping[str, str]) -> dict[str, torch.Tensor]:
        """The tensors that the decoder layer makes. `gives` names the carried ones by their place in `left_by`."""
        call = map_leaves(lambda _, leaf: state[leaf] if isinstance(leaf, Carried) else leaf, self)
        hidden = state[HIDDEN] if self.added is None else state[HIDDEN] + self.added
        if self.hidden_by_keyword:
            result = layer_module(**{_HIDDEN_KEYWORD: hidden}, **call.kwargs)
        else:
            result = layer_module(hidden, *call.args, **call.kwargs)
        carried = {gives[place]: tensor for place, tensor in call.left_by(result).items() if place in gives}
        return {HIDDEN: first_output(result), **carried}

    def left_by(self, result: Any) -> dict[str, torch.Tensor]:
        """The tensors that later decoder layers could get once this call has returned, by their place."""
        found = leaves({"arguments": self, "result": with_first_output(result, None)})
        return {place: leaf for place, leaf in found if isinstance(leaf, torch.Tensor)}


@dataclass(frozen=True, eq=False)
class Handover:
    """What one decoder layer leaves for later ones, with names in place of the tensors."""

    gives: Mapping[str, Carried]  # by their place in `LayerArguments.left_by`
    result: Any  # without the hidden states
    arguments: LayerArguments  # as they are after the call

    def only(self, wanted: Collection[str]) -> Handover:
        """Without the tensors that no decoder layer reads."""
        gives = {place: name for place, name in self.gives.items() if name in wanted}
        result = map_leaves(lambda _, leaf: leaf if isinstance(leaf, Carried) and leaf in wanted else None, self.result)
        return replace(self, gives=gives, result=result)

    def imitate(self, call: LayerArguments, hidden: torch.Tensor) -> Any:
        """Stands in for the decoder layer: leaves the names where it leaves the tensors, and returns as it does."""
        own = set(self.gives.values())
        pairs = zip(
            (*call.args, *call.kwargs.values()), (*self.arguments.args, *self.arguments.kwargs.values()), strict=False
        )
        for given, after in pairs:
            if own.isdisjoint(carried_in(after)):
                continue
            if isinstance(given, MutableMapping):
                given.update(after)
            elif isinstance(given, list):
                given[:] = after
        return with_first_output(self.result, hidden)
