"""Learns how a decoder block computes by watching one call of it, so that no architecture needs a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from calibrant.backends.torch.layers import output_axis
from calibrant.llm.checkpoint.calls import first_output, with_first_output

_TOLERANCE = 1e-4  # for sums in another order


class Branch(NamedTuple):
    """A part of a block, such as its attention, whose result is just the output of its last linear layer."""

    name: str
    last_layer: str
    form: Any  # of its result, for `with_first_output`


@dataclass(frozen=True)
class Anatomy:
    """Parts have their names in the whole module."""

    groups: Sequence[Sequence[str]]  # linear layers that read one tensor, in running order
    branches: Sequence[Branch] = ()
    norms: Sequence[str] = ()  # the parts whose weight is a vector


class _LayerCall(NamedTuple):
    layer: str
    input: torch.Tensor
    output: torch.Tensor


@dataclass
class _Watcher:
    calls: list[_LayerCall] = field(default_factory=list)
    branches: dict[str, Branch] = field(default_factory=dict)  # by last layer; an outer part replaces an inner one
    norms: list[str] = field(default_factory=list)
    part_calls: Counter[str] = field(default_factory=Counter)

    def after_layer(self, name: str, layer: Any, args: Any, output: Any) -> None:
        if len(args) != 1 or not isinstance(output, torch.Tensor) or not output.numel():
            return
        usual = functional.linear(args[0], layer.weight.movedim(output_axis(layer), 0), layer.bias)
        if usual.shape == output.shape and (usual - output).abs().max() <= _TOLERANCE * usual.abs().max():
            self.calls.append(_LayerCall(name, args[0], output.clone()))  # later code may change it in place

    def after_part(self, name: str, part: nn.Module, args: Any, result: Any) -> None:
        self.part_calls[name] += 1
        weight = getattr(part, "weight", None)
        if isinstance(weight, torch.Tensor) and weight.ndim == 1:
            self.norms.append(name)
        if not self.calls or not self.calls[-1].layer.startswith(f"{name}."):
            return
        last = self.calls[-1]
        output = first_output(result)
        if isinstance(output, torch.Tensor) and torch.equal(output, last.output):
            self.branches[last.layer] = Branch(name, last.layer, with_first_output(result, None))

    def anatomy(self) -> Anatomy:
        """Layers that are called twice, or not at all, or that do more than multiply and add, are left out."""
        counts = Counter(call.layer for call in self.calls)
        groups: dict[int, list[str]] = {}
        for call in self.calls:
            if counts[call.layer] == 1:
                groups.setdefault(id(call.input), []).append(call.layer)
        branches = [
            branch
            for layer, branch in self.branches.items()
            if [layer] in groups.values() and self.part_calls[branch.name] == 1
        ]
        return Anatomy(list(groups.values()), branches, self.norms)


@contextmanager
def watching(block: nn.Module, name: str, layers: Mapping[str, nn.Module]) -> Iterator[Callable[[], Anatomy]]:
    """Yields a function that tells what the block has done so far. Only `layers` count as linear layers."""
    watcher = _Watcher()
    with ExitStack() as hooks:
        for part_name, part in block.named_modules(prefix=name):
            if part_name in layers:
                hooks.enter_context(part.register_forward_hook(partial(watcher.after_layer, part_name)))
            elif part is not block:
                hooks.enter_context(part.register_forward_hook(partial(watcher.after_part, part_name)))
        yield watcher.anatomy
