"""The Gram matrices of linear layers' inputs, for as many layers at a time as a memory budget allows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from calibrant.backends.torch.calling import Caller
from calibrant.backends.torch.layers import matrix_of
from calibrant.data import Batch
from calibrant.progress import track
from calibrant.stats import GramStats
from calibrant.stats.summary import as_float32

MEMORY_BUDGET = 1 << 30


def grams_in_groups(
    module: torch.nn.Module, layers: Sequence[torch.nn.Module], caller: Caller, batches: Sequence[Batch]
) -> Iterator[tuple[torch.nn.Module, GramStats]]:
    """A group is observed when the one before it has been dealt with, so it sees the changes made to that."""
    groups: list[list[torch.nn.Module]] = [[]]
    room = MEMORY_BUDGET
    for layer in layers:
        size = 4 * matrix_of(layer).shape[1] ** 2
        if size > room and groups[-1]:
            groups, room = [*groups, []], MEMORY_BUDGET
        groups[-1].append(layer)
        room -= size
    for group in groups:
        grams: dict[torch.nn.Module, GramStats] = {}
        with ExitStack() as hooks:
            for layer in group:
                hooks.enter_context(layer.register_forward_pre_hook(partial(_add, grams), with_kwargs=True))
            for batch in track(batches, "Collecting Gram matrices", len(batches)):
                caller.call(module, batch.feed, batch.record.origin)
        yield from grams.items()


def _add(grams: dict[torch.nn.Module, GramStats], layer: torch.nn.Module, args: Any, kwargs: Any) -> None:
    values = as_float32(next(iter((*args, *kwargs.values()))))
    gram = GramStats.of(values.reshape(-1, values.shape[-1]))
    grams[layer] = grams[layer] + gram if layer in grams else gram
