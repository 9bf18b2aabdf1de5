"""Learns how a decoder layer computes by watching one call of it, so that no architecture needs a table."""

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
from calibrant.llm.checkpoint.experts import Experts

_TOLERANCE = 1e-4  # for sums in another order


@dataclass(frozen=True)
class Anatomy:
    """Parts have their names in the whole module."""

    groups: Sequence[Sequence[str]]  # linear layers that read one tensor, in running order
    norms: Sequence[str] = ()  # the parts whose weight is a vector
    experts: Sequence[str] = ()  # the mixtures whose experts can be run one by one


class _LayerCall(NamedTuple):
    layer: str
    input: torch.Tensor


@dataclass
class _Watcher:
    calls: list[_LayerCall] = field(default_factory=list)
    norms: list[str] = field(default_factory=list)
    experts: list[str] = field(default_factory=list)

    def after_layer(self, name: str, layer: Any, args: Any, output: Any) -> None:
        if len(args) != 1 or not isinstance(output, torch.Tensor) or not output.numel():
            return
        usual = functional.linear(args[0], layer.weight.movedim(output_axis(layer), 0), layer.bias)
        if _is_same(usual, output):
            self.calls.append(_LayerCall(name, args[0]))

    def after_experts(
        self, name: str, experts: Experts, module: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> None:
        given = [*args, *kwargs.values()]
        is_usual = len(given) == 3 and all(isinstance(each, torch.Tensor) and each.ndim == 2 for each in given)
        if is_usual and not given[1].is_floating_point() and _is_same(experts.run_with({}, *given), output):
            self.experts.append(name)

    def after_part(self, name: str, part: nn.Module, args: Any, result: Any) -> None:
        weight = getattr(part, "weight", None)
        if isinstance(weight, torch.Tensor) and weight.ndim == 1:
            self.norms.append(name)

    def anatomy(self) -> Anatomy:
        """Layers that are called twice, or not at all, or that do more than multiply and add, are left out."""
        counts = Counter(call.layer for call in self.calls)
        groups: dict[int, list[str]] = {}
        for call in self.calls:
            if counts[call.layer] == 1:
                groups.setdefault(id(call.input), []).append(call.layer)
        return Anatomy(
            list(groups.values()), self.norms, [name for name in self.experts if self.experts.count(name) == 1]
        )


def _is_same(usual: torch.Tensor, output: torch.Tensor) -> bool:
    return usual.shape == output.shape and bool((usual - output).abs().max() <= _TOLERANCE * usual.abs().max())


@contextmanager
def watching(
    layer_module: nn.Module, name: str, layers: Mapping[str, nn.Module], experts: Mapping[str, Experts]
) -> Iterator[Callable[[], Anatomy]]:
    """Yields a function that tells what the decoder layer has done so far. Only `layers` count as linear layers."""
    watcher = _Watcher()
    with ExitStack() as hooks:
        for part_name, part in layer_module.named_modules(prefix=name):
            if part_name in layers:
                hooks.enter_context(part.register_forward_hook(partial(watcher.after_layer, part_name)))
            elif part_name in experts:
                after = partial(watcher.after_experts, part_name, experts[part_name])
                hooks.enter_context(part.register_forward_hook(after, with_kwargs=True))
            elif part is not layer_module:
                hooks.enter_context(part.register_forward_hook(partial(watcher.after_part, part_name)))
        yield watcher.anatomy
