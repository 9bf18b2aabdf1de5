"""`BackwardStep`: one operator as it ran, which is all that a gradient rule sees."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.core.network.graph import Network, Op


@dataclass(frozen=True)
class BackwardStep:
    op: Op
    network: Network
    values: Mapping[str, np.ndarray]  # the activations of one run
    output_gradients: Sequence[np.ndarray | None]

    @property
    def gradient(self) -> np.ndarray:
        """The gradient of the first output."""
        gradient = self.output_gradients[0]
        return np.zeros(self.output.shape, np.float32) if gradient is None else gradient

    @property
    def output(self) -> np.ndarray:
        return self.values[self.op.outputs[0]]

    def has_input(self, index: int) -> bool:
        return bool(self.op.input(index))

    def input(self, index: int) -> np.ndarray:
        name = self.op.inputs[index]
        constant = self.network.constants.get(name)
        return constant.read() if constant else self.values[name]

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.op.attributes.get(name, default)


Rule = Callable[[BackwardStep, int], np.ndarray | None]
"""Gives the gradient of the input with this index, or None if that input only steers the operator."""


def summed_to(shape: tuple[int, ...], gradient: np.ndarray) -> np.ndarray:
    """The gradient of a tensor of this shape that was broadcast."""
    if gradient.shape == shape:
        return gradient
    added_axes = gradient.ndim - len(shape)
    stretched = [added_axes + axis for axis, size in enumerate(shape) if size == 1]
    return gradient.sum(axis=(*range(added_axes), *stretched)).reshape(shape)
