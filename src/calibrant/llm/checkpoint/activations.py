"""What W8A8 needs: layers that read their inputs in int8, and the parts that can scale those inputs at no cost."""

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

_INT8 = torch.iinfo(torch.int8)


def int8_for_each_token(inputs: torch.Tensor) -> torch.Tensor:
    """A layer's input as compressed-tensors rounds it."""
    peak = inputs.abs().amax(dim=-1, keepdim=True).clamp(min=torch.finfo(inputs.dtype).eps)
    scale = peak / ((_INT8.max - _INT8.min) / 2)
    return (inputs / scale).round_().clamp_(_INT8.min, _INT8.max).mul_(scale)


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
