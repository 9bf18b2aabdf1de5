"""Runs one decoder layer backwards, and gives each of its linear layers' inputs and output gradients."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from calibrant.llm.checkpoint.model import BatchContext, DecoderLayer

_seen: ContextVar[dict[str, tuple[torch.Tensor, torch.Tensor]]] = ContextVar("this thread's inputs and outputs")


class LayerTrace(NamedTuple):
    """A linear layer's inputs and its output's gradients, with a row for each token."""

    inputs: np.ndarray
    gradients: np.ndarray  # of the loss, by the layer's output


class Backward(NamedTuple):
    gradient: np.ndarray  # of the loss, by the decoder layer's input
    layers: Mapping[str, LayerTrace]


@contextmanager
def tracing(decoder_layer: DecoderLayer) -> Iterator[None]:
    """`backward` may be called, on several threads, for as long as the context lasts."""

    def note(name: str, layer: nn.Module, args: Any, output: torch.Tensor) -> torch.Tensor:
        _seen.get()[name] = (args[0].detach(), output)
        return output.clone()  # later code may change it in place

    with ExitStack() as hooks:
        for name in (name for group in decoder_layer.anatomy.groups for name in group):
            hooks.enter_context(decoder_layer.module.get_submodule(name).register_forward_hook(partial(note, name)))
        yield


@torch.enable_grad()
def backward(
    decoder_layer: DecoderLayer, hidden: np.ndarray, context: BatchContext, gradient: np.ndarray | None, seed: int
) -> Backward:
    """`gradient` is that by the decoder layer's output.

    The head takes None. Its loss is the sum of -log p(y) for a token y that is drawn from p at each place, so
    that the squares of the gradients estimate the Fisher information, which is the curvature of the KL divergence.
    """
    seen: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
    token = _seen.set(seen)
    try:
        given = torch.tensor(hidden, requires_grad=True)
        output = decoder_layer.forward(given.clone(), context)
    finally:
        _seen.reset(token)
    by_output = _gradient_by_logits(output.detach(), seed) if gradient is None else torch.from_numpy(gradient)
    wanted = [given, *(layer_output for _, layer_output in seen.values())]
    by_input, *by_layer = torch.autograd.grad(output, wanted, by_output, materialize_grads=True)
    layers = {name: LayerTrace(_rows(seen[name][0]), _rows(each)) for name, each in zip(seen, by_layer, strict=True)}
    return Backward(by_input.numpy(), layers)


def _gradient_by_logits(logits: torch.Tensor, seed: int) -> torch.Tensor:
    """That of -log p(y) is p, less 1 at y."""
    probabilities = logits.flatten(end_dim=-2).softmax(dim=-1)
    drawn = torch.multinomial(probabilities, 1, generator=torch.Generator().manual_seed(seed))
    probabilities[torch.arange(len(drawn)), drawn[:, 0]] -= 1
    return probabilities.reshape(logits.shape)


def _rows(tensor: torch.Tensor) -> np.ndarray:
    return tensor.reshape(-1, tensor.shape[-1]).numpy()
