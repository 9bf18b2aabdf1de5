"""Observes a module in place, through hooks."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from calibrant.backends.torch.calling import Caller
from calibrant.backends.torch.counting import summarize_tensor
from calibrant.backends.torch.layers import fingerprint, linear_layers
from calibrant.data import Data
from calibrant.progress import track
from calibrant.stats import BatchRecord, Collector, Statistics, View
from calibrant.stats.channels import DEFAULT_ROWS
from calibrant.stats.summary import Summary, as_float32


def observe(module: torch.nn.Module, data: Any, *, rows: int = DEFAULT_ROWS) -> Statistics:
    """Statistics of the input and output of every innermost module, named as "fc.input" and "fc.output".

    The module runs in eval mode, and is left as it was. `rows` rows of each linear layer's input are kept for the
    method "auto"; with 0, no activation leaves a GPU.
    """
    caller, linear = Caller.of(module, Data.of(data)), linear_layers(module)
    stats = Collector(fingerprint(module), rows)
    summaries: dict[str, Summary] = {}
    calls: Counter[str] = Counter()
    record: BatchRecord

    def count(name: str, sampled: bool, values: Any) -> None:
        tensor = next(iter(values), None) if isinstance(values, tuple | list) else values
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and not tensor.is_nested:
            summaries[name] = summaries.get(name, Summary()) + summarize_tensor(tensor)
            if sampled and rows:
                stats.add_rows(record, View(name, -1), as_float32(tensor), calls[name])
                calls[name] += 1

    def before(name: str, _: Any, args: Any, kwargs: Any) -> None:
        count(tensor_name(name, "input"), name in linear, [*args, *kwargs.values()])

    def after(name: str, _: Any, __: Any, output: Any) -> None:
        count(tensor_name(name, "output"), False, output)

    with ExitStack() as hooks:
        for name, part in module.named_modules():
            if name in linear or next(part.children(), None) is None:
                # The input is counted before the call, since a layer may overwrite it.
                hooks.enter_context(part.register_forward_pre_hook(partial(before, name), with_kwargs=True))
                hooks.enter_context(part.register_forward_hook(partial(after, name)))
        for batch in track(caller.batches(), "Observing batches"):
            record = batch.record
            caller.call(module, batch.feed, record.origin)
            for name, summary in summaries.items():
                stats.add_summary(record, name, summary)
            stats.finish_batch(record)
            summaries.clear()
            calls.clear()
    return stats.statistics()


def tensor_name(module: str, side: str) -> str:
    return f"{module}.{side}" if module else side
