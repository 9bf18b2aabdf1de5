"""Puts a module into eval mode as its owner would, and afterwards leaves it exactly as it was.

Calling `train()` again would not do: a module that overrides it may merge an adapter into its weights, which rounds.
So the module's attributes are noted beforehand, and put back.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from calibrant.backends.torch.dispatch import Intercepting, overwritten
from calibrant.backends.torch.layers import is_weight_hook, python_parts


class _Snapshot:
    """A module's attributes, with the contents of its lists, dicts and buffers. Weights are saved only on demand."""

    def __init__(self, module: nn.Module) -> None:
        self._modes = [(part, part.training) for part in module.modules()]
        self._containers: list[tuple[Any, Any]] = []
        tensors: list[torch.Tensor] = list(module.buffers())
        for _, part in python_parts(module):
            attributes = vars(part)
            containers = [value for value in attributes.values() if isinstance(value, list | dict | set)]
            self._containers += [(container, _contents(container)) for container in (attributes, *containers)]
            tensors += [value for value in attributes.values() if isinstance(value, torch.Tensor)]
        self._data = [(tensor, tensor.data) for tensor in (*module.parameters(), *tensors)]
        self._saved = [(tensor.data, tensor.detach().clone()) for tensor in tensors if tensor.layout == torch.strided]
        self._overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []

    def saving_overwritten(self) -> AbstractContextManager[Any]:
        """Within this context, each tensor is saved just before an operator changes it."""

        def save_and_run(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            self._overwritten += [(tensor, tensor.clone()) for tensor in overwritten(operator, args, kwargs)]
            return operator(*args, **kwargs)

        return Intercepting(save_and_run)

    @property
    def has_changed_tensors(self) -> bool:
        return bool(self._overwritten) or any(not _is_same(tensor, data) for tensor, data in self._data)

    def restore(self) -> None:
        for tensor, values in (*reversed(self._overwritten), *self._saved):
            if tensor.shape == values.shape and not torch.equal(tensor, values):
                with torch.inference_mode():
                    tensor.copy_(values)
        for tensor, data in self._data:
            if not _is_same(tensor, data):
                tensor.data = data
        for container, contents in self._containers:
            _refill(container, contents)
        for part, training in self._modes:
            part.training = training


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Within this context the module is in eval mode, and calls each of its layers. Whatever changes is undone."""
    snapshot = _Snapshot(module)
    try:
        with torch.no_grad():
            with snapshot.saving_overwritten():
                module.eval()
            for _, part in python_parts(module):
                turn_off_fused_path(part)
                # A weight that a hook computes dates from the last call, which may have been in training.
                for hook in filter(is_weight_hook, part._forward_pre_hooks.values()):
                    hook(part, ())
        with _without_compiler(module):
            yield
    finally:
        snapshot.restore()


def mode_changes_weights(module: nn.Module) -> bool:
    """Whether an overriding `train()` or `eval()` changes tensors, as LoRA layers do that merge their adapter."""
    snapshot = _Snapshot(module)
    try:
        with torch.no_grad(), snapshot.saving_overwritten():
            module.train()
            module.eval()
        return snapshot.has_changed_tensors
    finally:
        snapshot.restore()


def turn_off_fused_path(part: nn.Module) -> None:
    """PyTorch's transformer layers have a path that reads the weights of their linear layers and never calls them."""
    if isinstance(part, nn.TransformerEncoder):
        part.use_nested_tensor = False
    if isinstance(part, nn.TransformerEncoderLayer):
        part.activation_relu_or_gelu = 0


def _without_compiler(module: nn.Module) -> AbstractContextManager[Any]:
    """Compiled code would not see hooks that were added later. The compiler is slow to import, so ask first."""
    is_compiled = any(hasattr(part, "_orig_mod") or part._compiled_call_impl for _, part in python_parts(module))
    return torch.compiler.set_stance("force_eager") if is_compiled else nullcontext()


def _is_same(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """Whether nothing was assigned to the tensor's `data`."""
    return tensor.layout != torch.strided or (tensor.data_ptr() == data.data_ptr() and tensor.shape == data.shape)


def _contents(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: Any) -> None:
    if not container and not contents:
        return
    container.clear()
    if isinstance(container, list):
        container.extend(contents)
    else:
        container.update(contents)
