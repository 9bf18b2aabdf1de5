"""Finds the part that can scale a group's input at no cost, which smoothing for int8 activations needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from calibrant.backends.torch.dispatch import forwards_replaced
from calibrant.backends.torch.layers import is_transposed_linear
from calibrant.llm.checkpoint.model import DecoderLayer


def find_producer(decoder_layer: DecoderLayer, group: Sequence[str], candidates: Sequence[str]) -> str | None:
    """The norm or linear layer whose weight and bias can take a gain for each channel that this group reads.

    Each candidate is tried: its rows are scaled, the group's input is scaled back, and the output must stay as it
    was. The gains are powers of two, so that holds exactly, and the weights are restored exactly.
    """
    consumers: list[Any] = [decoder_layer.model.module.get_submodule(name) for name in group]
    width = consumers[0].weight.shape[0 if is_transposed_linear(consumers[0]) else 1]
    gain = 2.0 ** (torch.arange(width, device=decoder_layer.model.device.place) % 3 - 1)
    expected = decoder_layer.run(*decoder_layer.example)

    def undo_and_run(forward: Callable[..., Any], inputs: torch.Tensor) -> torch.Tensor:
        return forward(inputs / gain)

    for name in candidates:
        part: Any = decoder_layer.model.module.get_submodule(name)
        if len(part.weight) != width or is_transposed_linear(part):
            continue
        with _scaled(part, gain), forwards_replaced({each: partial(undo_and_run, each.forward) for each in consumers}):
            found = decoder_layer.run(*decoder_layer.example)
            if all(np.array_equal(found[key], expected[key]) for key in expected):
                return name
    return None


@contextmanager
def _scaled(part: nn.Module, gain: torch.Tensor) -> Iterator[None]:
    rows = [parameter.data.view(len(gain), -1) for parameter in part.parameters(recurse=False)]
    for each in rows:
        each.mul_(gain[:, None])
    try:
        yield
    finally:
        for each in rows:
            each.div_(gain[:, None])
