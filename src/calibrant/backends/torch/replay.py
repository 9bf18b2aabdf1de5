"""Runs steps of a tape again, on values that the walk holds as NumPy arrays."""

from __future__ import annotations

from collections.abc import Mapping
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
        storage = self._storage(value)
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu().numpy()

    def free(self, value: str) -> None:
        self._values.pop(value, None)

    def run_layer(self, call: LayerCall, matrix: torch.Tensor, bias: torch.Tensor | None) -> None:
        given = self.tensor(call.input).to(matrix)
        if not (matrix.is_cpu and matrix.dtype == torch.float32 and given.numel()):
            self._store(call.result, torch.nn.functional.linear(given, matrix, bias))
            return
        # These products are most of the walk's time, and NumPy's BLAS is faster than PyTorch's on AMD's processors.
        rows = given.detach().reshape(-1, given.shape[-1]).numpy() @ matrix.detach().numpy().T
        outputs = torch.from_numpy(rows).reshape(*given.shape[:-1], len(matrix))
        self._store(call.result, outputs if bias is None else outputs.add_(bias))

    def run_operator(self, step: OperatorCall) -> None:
        copies: Mapping[str, Storage] = {old: self._storage(old).clone() for old in step.overwrites}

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
            tensor = ref.over(Storage(device=tensor.device)).copy_(tensor)
        self._values[ref.value] = tensor.untyped_storage()

    def _storage(self, value: str) -> Storage:
        if value in self._constants:
            return self._constants[value]
        if value not in self._values:
            self._values[value] = torch.from_numpy(self._live[value]).to(self._device).untyped_storage()
        return self._values[value]
