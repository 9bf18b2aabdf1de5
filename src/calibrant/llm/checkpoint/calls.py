"""Steps into a module's calls: to stand in for one of its parts, to end the call early, or to keep its arguments."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

_HIDDEN_KEYWORD = "hidden_states"


class Interrupt(Exception):
    """Ends a module's call once it has computed all that is wanted."""


def first_output(result: Any) -> Any:
    """Decoder layers and their parts give a tensor, or a sequence that begins with it."""
    return result[0] if isinstance(result, tuple | list) else result


def with_first_output(like: Any, tensor: torch.Tensor | None) -> Any:
    """A result of the form of `like` that holds only this tensor."""
    if isinstance(like, tuple | list):
        return (tensor, *[None] * (len(like) - 1))
    return tensor


@dataclass(frozen=True, eq=False)
class LayerArguments:
    """What a decoder layer gets besides the hidden states: masks, positions and the like."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    hidden_by_keyword: bool

    @classmethod
    def split(cls, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, LayerArguments]:
        """The hidden states of a call, and the rest of it."""
        if args:
            return args[0], cls(args[1:], kwargs, hidden_by_keyword=False)
        others = {name: value for name, value in kwargs.items() if name != _HIDDEN_KEYWORD}
        return kwargs.get(_HIDDEN_KEYWORD), cls((), others, hidden_by_keyword=True)

    def run(self, layer_module: nn.Module, hidden: torch.Tensor) -> torch.Tensor:
        if self.hidden_by_keyword:
            return first_output(layer_module(**{_HIDDEN_KEYWORD: hidden}, **self.kwargs))
        return first_output(layer_module(hidden, *self.args, **self.kwargs))
