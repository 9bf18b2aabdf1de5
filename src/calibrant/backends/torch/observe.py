"""Observes a module where it lies, through hooks that are removed afterwards."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from calibrant.backends.torch.calling import Caller
from calibrant.backends.torch.counting import summarize_tensor
from calibrant.backends.torch.describe import tensor_name
from calibrant.backends.torch.evaluation import evaluating
from calibrant.backends.torch.layers import is_linear, python_parts
from calibrant.core.stats import BatchRecord, Collector, Summary, View, as_float32
from calibrant.data import Batch
from calibrant.graph.planning.needs import Needs


@dataclass
class _Tally:
    """What one batch has given so far. A part may be called several times."""

    record: BatchRecord
    collector: Collector
    summaries: dict[str, Summary] = field(default_factory=dict)
    calls: Counter[str] = field(default_factory=Counter)


class _Observer:
    def __init__(self, caller: Caller, needs: Needs) -> None:
        self._caller = caller
        self._needs = needs
        self._lock = threading.Lock()  # a module may keep state, so it gets one batch at a time
        self._tally: _Tally

    def observe(self, batch: Batch, collector: Collector) -> None:
        with self._lock:
            self._tally = _Tally(batch.record, collector)
            self._caller.call(self._caller.inputs(batch.feed), batch.record.origin)
            for name, summary in self._tally.summaries.items():
                collector.add_summary(batch.record, name, summary)

    def before_call(self, name: str, part: nn.Module, args: Any, kwargs: Any) -> None:
        """The input is counted before the call, since a layer may overwrite it."""
        self._count(tensor_name(name, "input"), [*args, *kwargs.values()])

    def after_call(self, name: str, part: nn.Module, args: Any, output: Any) -> None:
        self._count(tensor_name(name, "output"), output)

    def _count(self, name: str, values: Any) -> None:
        """Of several values, the first is counted."""
        tensor = next(iter(values), None) if isinstance(values, tuple | list) else values
        if name not in self._needs.tensors or not _is_dense_float(tensor):
            return
        assert tensor is not None
        tally = self._tally
        tally.summaries[name] = tally.summaries.get(name, Summary()) + summarize_tensor(tensor)
        view = View(name, -1)
        if view in self._needs.views:
            tally.collector.add_rows(tally.record, view, as_float32(tensor), tally.calls[name])
            tally.calls[name] += 1


def observed_parts(module: nn.Module) -> dict[str, nn.Module]:
    """The linear layers, and all parts that have no parts of their own."""
    return {name: part for name, part in python_parts(module) if is_linear(part) or not list(part.children())}


@contextmanager
def observing(caller: Caller, needs: Needs) -> Iterator[_Observer]:
    observer = _Observer(caller, needs)
    with evaluating(caller.module):  # which also removes the hooks
        for name, part in observed_parts(caller.module).items():
            part.register_forward_pre_hook(partial(observer.before_call, name), with_kwargs=True)
            part.register_forward_hook(partial(observer.after_call, name))
        yield observer


def _is_dense_float(value: Any) -> bool:
    return (
        torch.is_tensor(value) and value.is_floating_point() and value.layout == torch.strided and not value.is_nested
    )
