"""Runs one decoder layer backwards, and gives each of its matrices' inputs and output gradients."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch

from calibrant.llm.checkpoint.calls import HIDDEN, State
from calibrant.llm.checkpoint.device import to_host
from calibrant.llm.checkpoint.model import BatchContext, DecoderLayer

_seen: ContextVar[dict[str, tuple[torch.Tensor, torch.Tensor]]] = ContextVar("this thread's inputs and outputs")


class LayerTrace(NamedTuple):
    """A matrix's inputs and its output's gradients, with a row for each token that it got."""

    inputs: torch.Tensor
    gradients: torch.Tensor  # of the loss, by the layer's output


class Backward(NamedTuple):
    gradients: State  # of the loss, by the floats in the decoder layer's state
    matrices: Mapping[str, LayerTrace]  # by the checkpoint's names


def tracing(decoder_layer: DecoderLayer) -> AbstractContextManager[None]:
    """`backward` may be called, on several threads, for as long as the context lasts."""
    model = decoder_layer.model

    def multiply(name: str, rows: torch.Tensor) -> torch.Tensor:
        output = model.device.rough_linear(rows, model.loaded_matrix(name))
        _seen.get()[name] = (rows.detach(), output)
        return output.clone()  # later code may change it in place

    return model.multiplying([decoder_layer.anatomy], multiply)


@torch.enable_grad()
def backward(
    decoder_layer: DecoderLayer, state: State, context: BatchContext, gradients: State | None, seed: int
) -> Backward:
    """`gradients` are those by the state that follows the decoder layer.

    The head takes None. Its loss is the sum of -log p(y) for a token y that is drawn from p at each place, so
    that the squares of the gradients estimate the Fisher information, which is the curvature of the KL divergence.
    """
    device = decoder_layer.model.device
    given = {name: device.copy(array) for name, array in state.items()}
    floats = {name: tensor.requires_grad_() for name, tensor in given.items() if tensor.is_floating_point()}
    seen: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
    token = _seen.set(seen)
    try:
        following = {**floats, **decoder_layer.forward({name: each.clone() for name, each in given.items()}, context)}
    finally:
        _seen.reset(token)
    if gradients is None:
        by_output = {HIDDEN: _gradient_by_logits(following[HIDDEN].detach(), seed)}
    else:
        by_output = {name: device.tensor(array) for name, array in gradients.items() if following[name].requires_grad}

    seen = {name: pair for name, pair in seen.items() if pair[1].requires_grad}
    wanted = [*floats.values(), *(output for _, output in seen.values())]
    outputs = [following[name] for name in by_output]
    found = torch.autograd.grad(outputs, wanted, list(by_output.values()), materialize_grads=True)
    by_matrix = zip(seen, found[len(floats) :], strict=True)
    matrices = {name: LayerTrace(_rows(seen[name][0]), _rows(gradient)) for name, gradient in by_matrix}
    return Backward(dict(zip(floats, map(to_host, found[: len(floats)]), strict=True)), matrices)


def _gradient_by_logits(logits: torch.Tensor, seed: int) -> torch.Tensor:
    """That of -log p(y) is p, less 1 at y. The random numbers are the same on every device."""
    probabilities = _rows(logits).softmax(dim=-1)
    count, vocabulary = probabilities.shape
    uniform = torch.from_numpy(np.random.default_rng(seed).random((count, 1), np.float32)).to(logits.device)
    cumulative = probabilities.cumsum(dim=-1)
    drawn = torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).clamp(max=vocabulary - 1)
    return probabilities.scatter_add_(1, drawn, -torch.ones_like(uniform)).reshape(logits.shape)


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, tensor.shape[-1])
