"""Steps into a model's call: to watch the operators that it runs, or to replace the `forward` of some of its parts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode  # where PyTorch's manual imports it from

from calibrant.backends.torch.nested import leaves

Handler = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]
"""Gets an operator with its arguments and keyword arguments. It must call it, and return its result."""


class Intercepting(TorchDispatchMode):
    """Within this context, every operator on this thread goes through a handler."""

    supports_higher_order_operators = True

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and to skip the compiler PyTorch would import it

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(operator, args, kwargs or {})


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    return (leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor))


def overwritten(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The arguments that an operator changes in place."""
    schema = getattr(operator, "_schema", None)  # `torch.cond` and its like have none, and change nothing
    if schema is None or not schema.is_mutable:
        return []
    given = {parameter.name: value for parameter, value in zip(schema.arguments, args, strict=False)} | dict(kwargs)
    names = [parameter.name for parameter in schema.arguments if parameter.alias_info and parameter.alias_info.is_write]
    return list(tensors_in([given.get(name) for name in names]))


@contextmanager
def forwards_replaced(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Each module runs the given function in place of its own `forward`, for as long as the context lasts."""
    previous = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module, earlier in previous.items():
            del module.forward
            if earlier is not None:
                module.forward = earlier
