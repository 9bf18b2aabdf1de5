"""A stand-in for a GPU, on a CPU. It refuses what CUDA refuses of tensors that are on the wrong device.

Its tensors are ordinary ones whose storage is marked. They say that they are on `PLACE`, and not on the CPU.
"""

from weakref import WeakKeyDictionary

import torch
from torch.overrides import TorchFunctionMode

PLACE = torch.device("cpu", 1)
_TAKE_ANY_DEVICE = {"copy_", "set_", "_has_compatible_shallow_copy_type"}
_TAKE_INDICES_FROM_THE_HOST = {"__getitem__", "__setitem__"}


class StandInGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self._sizes = WeakKeyDictionary()
        self.peak_bytes = 0
        self.products = set()  # the types in which matrices were multiplied on it

    @property
    def held_bytes(self):
        return sum(self._sizes.values())

    def holds(self, tensor):
        return not tensor.is_meta and tensor.untyped_storage() in self._sizes

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        given = list(_tensors_in([*args, *kwargs.values()]))
        held = [self.holds(tensor) for tensor in given]
        if name in ("device", "is_cpu") and any(held):
            return PLACE if name == "device" else False
        if name in ("numpy", "__array__") and held[0]:
            raise TypeError("A tensor on the GPU cannot be read by NumPy.")

        wanted = self._wanted_place(name, args, kwargs)
        if wanted is None:
            self._check_together(name, given, held)
        result = function(*args, **kwargs)
        if name in ("linear", "matmul") and any(held):
            self.products.add(result.dtype)
        if wanted is None:
            stays = held[0] if name in _TAKE_ANY_DEVICE else any(held)
        else:
            stays = wanted == PLACE
            if isinstance(result, torch.Tensor) and self.holds(result) != stays:
                result = result.clone()
        return self._marked(result) if stays else result

    def _wanted_place(self, name, args, kwargs):
        if name == "cpu":
            return torch.device("cpu")
        for argument in (kwargs.get("device"), *(args[1:] if name == "to" else ())):
            if isinstance(argument, torch.Tensor):
                return PLACE if self.holds(argument) else argument.device
            if isinstance(argument, torch.device | str):
                return torch.device(argument)
        return None

    def _check_together(self, name, given, held):
        on_host = [tensor for tensor, is_held in zip(given, held, strict=True) if not is_held and tensor.ndim]
        if name in _TAKE_INDICES_FROM_THE_HOST and held[0]:
            on_host = [tensor for tensor in on_host if tensor.is_floating_point()]
        if on_host and any(held) and name not in _TAKE_ANY_DEVICE:
            raise RuntimeError(f"{name} got tensors on the GPU and on the CPU.")

    def _marked(self, result):
        for tensor in _tensors_in([result]):
            if not tensor.is_meta and not self.holds(tensor):
                storage = tensor.untyped_storage()
                self._sizes[storage] = storage.nbytes()
                if storage.nbytes() > 10_000:  # summing for every small one would be slow
                    self.peak_bytes = max(self.peak_bytes, self.held_bytes)
        return result


def _tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)
