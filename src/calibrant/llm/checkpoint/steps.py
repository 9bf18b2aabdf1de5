"""Cuts a loaded stage into the blocks of the walk. Each of these *steps* ends just before a group of linear layers.

A step calls the stage from its beginning, and interrupts it at the group. A branch that an earlier step went through,
such as the attention, is stood in for by its result. So each linear layer and each attention runs once for each batch.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from calibrant.backends.torch.describe import residual_name, tensor_name
from calibrant.backends.torch.layers import output_axis
from calibrant.core.network.layers import Layer
from calibrant.data import Batch
from calibrant.flow.section import Live
from calibrant.llm.checkpoint.anatomy import Branch
from calibrant.llm.checkpoint.calls import Interrupt, forwards_replaced, with_first_output
from calibrant.llm.checkpoint.model import Entry, Stage

HIDDEN = "hidden states"  # the name of all that is live between two stages

_ADDITIONS = (torch.add, torch.Tensor.add, torch.Tensor.add_, torch.Tensor.__radd__)


@dataclass(frozen=True)
class _Run:
    """One batch on its way through one step."""

    live: Live
    is_float: bool
    added: dict[str, np.ndarray] = field(default_factory=dict)


_current: ContextVar[_Run] = ContextVar("the run on this thread")


class _Awaited(torch.Tensor):
    """Stands for the output of a layer that is not solved yet, to find the residual that it is added to."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.dropout:
            return args[0]
        others = [each for each in args if isinstance(each, torch.Tensor) and not isinstance(each, cls)]
        if function in _ADDITIONS and others and not kwargs:
            raise Interrupt(others[0])
        raise Interrupt


@dataclass(frozen=True)
class Step:
    stage: Stage
    entries: Mapping[int, Entry]  # by the batch's position
    next_layers: Sequence[Layer]  # none for the last step, which ends with the stage
    later_layers: Sequence[Layer]
    rounded: dict[str, np.ndarray]  # the solved matrices, shared by the stage's steps

    @property
    def kept(self) -> Collection[str]:
        if not self.next_layers:
            return {HIDDEN}
        first = self.next_layers[0]
        results = [tensor_name(branch.name, "output") for branch in self.stage.anatomy.branches]
        return {HIDDEN, first.input, residual_name(first.name), *results}

    @contextmanager
    def load(self, rounded: Mapping[str, np.ndarray]) -> Iterator[Step]:
        self.rounded.update(rounded)
        part = self.stage.module.get_submodule
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        forwards |= {part(name): partial(self._solved_layer, name) for name in self.rounded}
        forwards |= {part(layer.name): self._next_layer for layer in self.next_layers}
        forwards |= {part(layer.name): _interrupt for layer in self.later_layers}
        for branch in self.stage.anatomy.branches:
            if branch.last_layer in self.rounded:
                forwards[part(branch.name)] = partial(self._finished_branch, branch)
        with forwards_replaced(forwards):
            yield self

    def run_float(self, live: Live, batch: Batch) -> Live:
        return self._run(_Run(live, is_float=True), batch)

    def run_rounded(self, live: Live, batch: Batch) -> Live:
        return self._run(_Run(live, is_float=False), batch)

    def _run(self, run: _Run, batch: Batch) -> Live:
        token = _current.set(run)
        try:
            run.added[HIDDEN] = self.stage.run(run.live[HIDDEN], self.entries[batch.record.position])
        except Interrupt as interrupt:
            for residual in interrupt.args:
                run.added[residual_name(self.next_layers[0].name)] = residual.numpy()
        finally:
            _current.reset(token)
        return run.added

    def _solved_layer(self, name: str, inputs: torch.Tensor) -> torch.Tensor:
        layer: Any = self.stage.module.get_submodule(name)
        matrix = layer.weight.movedim(output_axis(layer), 0).numpy() if _current.get().is_float else self.rounded[name]
        # These products are most of the walk's time, and NumPy's BLAS is faster than PyTorch's on AMD's processors.
        rows = inputs.reshape(-1, inputs.shape[-1]).numpy() @ matrix.T
        outputs = torch.from_numpy(rows).reshape(*inputs.shape[:-1], len(matrix))
        return outputs if layer.bias is None else outputs.add_(layer.bias)

    def _next_layer(self, inputs: torch.Tensor) -> torch.Tensor:
        _current.get().added[self.next_layers[0].input] = inputs.contiguous().numpy()
        if len(self.next_layers) > 1:
            raise Interrupt
        return torch.empty(0).as_subclass(_Awaited)

    def _finished_branch(self, branch: Branch, /, *args: Any, **kwargs: Any) -> Any:
        run = _current.get()
        name = tensor_name(branch.name, "output")
        if name in run.live:
            return with_first_output(branch.form, torch.tensor(run.live[name]))
        inputs = torch.from_numpy(run.live[tensor_name(branch.last_layer, "input")])
        output = self._solved_layer(branch.last_layer, inputs)
        run.added[name] = output.numpy()
        return with_first_output(branch.form, output.clone())


def _interrupt(inputs: torch.Tensor) -> torch.Tensor:
    raise Interrupt


def cut_into_steps(
    stage: Stage, layers: Mapping[str, Layer], entries: Mapping[int, Entry], to_the_end: bool
) -> Iterator[Step]:
    """The steps to those of `layers` that the stage holds. With `to_the_end`, one more gives the stage's output."""
    groups = [[layers[name] for name in group if name in layers] for group in stage.anatomy.groups]
    groups = [group for group in groups if group]
    rounded: dict[str, np.ndarray] = {}
    for index, group in enumerate(groups):
        later = [layer for each in groups[index + 1 :] for layer in each]
        yield Step(stage, entries, group, later, rounded)
    if to_the_end:
        yield Step(stage, entries, (), (), rounded)
