"""Calls a whole model in little memory: each matrix of a decoder layer is multiplied straight from a mapped file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from calibrant.llm.checkpoint.device import Device
from calibrant.llm.checkpoint.model import CheckpointModel
from calibrant.llm.checkpoint.parameters import Read
from calibrant.llm.checkpoint.stacks import stacks_of


@dataclass(frozen=True)
class Changes:
    """How a model differs from its checkpoint.

    Args:
        read_outer: Gives the embedding, the head and all else outside the decoder layers.
        matrices: For some of the decoder layers' matrices, what gives another, as (outputs, inputs).
        gains: For some, a factor for each output. Gradients reach these.
    """

    read_outer: Read | None = None
    matrices: Mapping[str, Callable[[], np.ndarray]] = field(default_factory=dict)
    gains: Mapping[str, torch.Tensor] = field(default_factory=dict)


@contextmanager
def streamed(model: CheckpointModel, changes: Changes = Changes()) -> Iterator[Any]:
    """The whole module, whose decoder layers hold none of their matrices. Its products are the device's rough ones."""
    device = model.device
    linear = {f"{name}.weight" for each in model.anatomies[:-1] for group in each.groups for name in group}
    mixtures = [name for each in model.anatomies for name in each.experts]
    stacks = {f"{name}.{stack}" for name in mixtures for stack in stacks_of(model.experts[name].module)}
    head = model.weights_in(model.anatomies[-1])

    def matrix(name: str) -> torch.Tensor:
        if name in changes.matrices:
            return device.tensor(changes.matrices[name]())
        return model.loaded_matrix(name) if name in head else model.stored_matrix(name)

    @cache
    def split(name: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits can be large and close together. Only their distances from their mean are fit for bfloat16."""
        mean = matrix(name).mean(dim=0, keepdim=True)
        return mean, (matrix(name) - mean).bfloat16()

    def multiply(name: str, rows: torch.Tensor) -> torch.Tensor:
        if name in head and device.has_bfloat16:
            mean, distances = split(name)
            return rows @ mean.T + _FixedProduct.apply(rows, lambda: distances, device)
        # A new tensor in any case, since the model may change it in place.
        return _FixedProduct.apply(rows, partial(matrix, name), device) * changes.gains.get(name, 1)

    with model.whole(linear | stacks, changes.read_outer) as module, model.multiplying(model.anatomies, multiply):
        yield module


class _FixedProduct(torch.autograd.Function):
    """By a matrix that is fetched again on the way back, so that none is held in between."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor, matrix: Callable[[], torch.Tensor], device: Device) -> torch.Tensor:
        context.matrix, context.device = matrix, device
        return device.rough_linear(rows.detach(), matrix())

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return context.device.rough_linear(gradient, context.matrix().T), None, None
