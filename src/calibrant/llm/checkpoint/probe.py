"""`Probe`: watches one call of the whole model, and learns what each decoder layer gets, does and hands on."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from calibrant.backends.torch.dispatch import tensors_in
from calibrant.errors import CalibrantError
from calibrant.llm.checkpoint.anatomy import Anatomy, watching
from calibrant.llm.checkpoint.calls import (
    HIDDEN,
    Carried,
    Handover,
    LayerArguments,
    State,
    carried_in,
    first_output,
    marked,
    with_first_output,
)
from calibrant.llm.checkpoint.device import to_host
from calibrant.llm.checkpoint.experts import Experts


class Probed(NamedTuple):
    """One decoder layer in a call of the whole model."""

    state: State  # that it got
    call: LayerArguments
    output: np.ndarray
    handover: Handover
    anatomy: Anatomy


class Probe:
    """Watches the decoder layers in one call of the whole model."""

    def __init__(self, model_name: str, linear: Mapping[str, nn.Module], experts: Mapping[str, Experts]) -> None:
        self._model_name = model_name
        self._linear = linear
        self._experts = experts
        self._layers: list[Probed] = []
        self._names: dict[int, Carried] = {}  # of the tensors that decoder layers have left, by their `id`
        self._tensors: dict[str, torch.Tensor] = {}
        self._values: dict[str, np.ndarray] = {}  # as they were left

    def watch(self, name: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a decoder layer's `forward` with these arguments."""
        hidden, call = LayerArguments.split(args, kwargs)
        state = {HIDDEN: to_host(hidden).copy()}
        before = marked(call, self._names)
        given = {id(tensor): tensor for tensor in tensors_in(call)}
        with watching(module, name, self._linear, self._experts) as anatomy:
            result = forward(*args, **kwargs)
        output = to_host(first_output(result)).copy()
        if not math.isfinite(np.abs(output).max()):
            raise CalibrantError(
                f"{name} of {self._model_name} gives NaN or infinity. Check that its weights are not damaged."
            )
        gives = {}
        for place, tensor in call.left_by(result).items():
            if id(tensor) not in given and id(tensor) not in self._names:
                gives[place] = self._names[id(tensor)] = Carried(f"{name} {place}")
                self._tensors[gives[place]] = tensor
                self._values[gives[place]] = to_host(tensor).copy()
        handover = Handover(gives, *marked((with_first_output(result, None), call), self._names))
        self._layers.append(Probed(state, before, output, handover, anatomy()))
        return result

    @property
    def is_chain(self) -> bool:
        """Whether each decoder layer reads just what those before it gave."""
        is_kept = all(np.array_equal(to_host(self._tensors[name]), self._values[name]) for name in self._read(0))
        return is_kept and all(np.array_equal(one.output, after.state[HIDDEN]) for one, after in pairwise(self._layers))

    def result(self) -> list[Probed]:
        """Each decoder layer's state holds what earlier ones made, and what it or a later one reads."""
        probed = []
        made: list[Carried] = []
        for index, layer in enumerate(self._layers):
            read = self._read(index)
            carried: State = {name: self._values[name] for name in made if name in read}
            state = {**layer.state, **carried}
            probed.append(layer._replace(state=state, handover=layer.handover.only(read)))
            made += layer.handover.gives.values()
        return probed

    def _read(self, first: int) -> set[Carried]:
        """What the decoder layers from this one on get."""
        return set(carried_in([layer.call for layer in self._layers[first:]])) if self._names else set()
