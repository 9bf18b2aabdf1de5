"""`LazyWeight`: the float weight of an integer layer, which is computed only if its values are used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from calibrant.backends.torch.nested import map_leaves
from calibrant.errors import CalibrantError

_METADATA = frozenset(
    {
        "device",
        "dim",
        "dtype",
        "is_cpu",
        "is_cuda",
        "is_floating_point",
        "ndim",
        "numel",
        "requires_grad",
        "shape",
        "size",
    }
)
_ASSIGNMENTS = frozenset({"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"})


class LazyWeight(torch.Tensor):
    """Many parents ask a layer's weight for its type on every call, and a few compute with it."""

    compute: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, compute: Callable[[], torch.Tensor], like: torch.Tensor, shape: tuple[int, int]) -> LazyWeight:
        """A lazy weight with the type and device of `like`."""
        weight = like.new_empty(()).expand(shape).as_subclass(cls)
        weight.compute = compute
        return weight

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in _METADATA:
            return super().__torch_function__(function, types, args, kwargs)
        if name in ("data", "detach"):
            return args[0]
        is_in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        if is_in_place and args and isinstance(args[0], cls):
            raise CalibrantError(
                "The weight of an Int8Linear cannot be changed. Keep the quantized module in eval mode, or pass this "
                "layer's name to quantize_linear's exclude."
            )
        args, kwargs = map_leaves(_computed, (args, kwargs or {}))
        return function(*args, **kwargs)


def _computed(name: str, value: Any) -> Any:
    return value.compute() if isinstance(value, LazyWeight) else value
