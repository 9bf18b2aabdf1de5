"""Runs steps of a tape again, on values that the walk holds as NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from calibrant.backends.torch.dispatch import tensors_in
from calibrant.backends.torch.nested import map_leaves
from calibrant.backends.torch.tape import LayerCall, OperatorCall, Ref, Storage, Tape, is_ref
from calibrant.flow.spill import Live


class Replay:
    """The values of one batch within one section. A live value is read when a step first needs it."""

    def __init__(self, tape: Tape, live: Live, device: torch.device) -> None:
        self._constants = tape.constants
        self._live = live
        self._device = device
        self._values: dict[str, Storage] = {}

    def tensor(self, ref: Ref) -> torch.Tensor:
        return ref.over(self._storage(ref.value))

    def as_bytes(self, value: str) -> np.ndarray:
        return self._bytes(value).cpu().numpy()

    def free(self, value: str) -> None:
        self._values.pop(value, None)

    def run_layer(self, call: LayerCall, layer: Callable[..., torch.Tensor]) -> None:
        self._store(call.result, layer(*map(self.tensor, (call.input, *call.routing))))

    def run_operator(self, step: OperatorCall) -> None:
        copies: Mapping[str, Storage] = {old: self._bytes(old).clone().untyped_storage() for old in step.overwrites}

        def actual(name: str, argument: Any) -> Any:
            if not is_ref(argument):
                return argument
            return argument.over(copies[argument.value]) if argument.value in copies else self.tensor(argument)

        args, kwargs = map_leaves(actual, (step.args, step.kwargs), is_leaf=is_ref)
        returned = list(tensors_in(step.operator(*args, **kwargs)))
        for position, result in step.results.items():
            self._store(result, returned[position])
        for old, new in step.overwrites.items():
            self._values[new] = copies[old]

    def _store(self, ref: Ref, tensor: torch.Tensor) -> None:
        """Later steps read the storage by the recorded strides, so it must be laid out as it was."""
        if (tensor.dtype, tensor.stride(), tensor.storage_offset()) != (ref.dtype, ref.strides, ref.offset):
            tensor = ref.over(tensor.new_empty(0).untyped_storage()).copy_(tensor)
        self._values[ref.value] = tensor.untyped_storage()

    def _bytes(self, value: str) -> torch.Tensor:
        storage = self._storage(value)
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    def _storage(self, value: str) -> Storage:
        if value in self._constants:
            return self._constants[value]
        if value not in self._values:
            self._values[value] = torch.from_numpy(self._live[value]).to(self._device).untyped_storage()
        return self._values[value]
