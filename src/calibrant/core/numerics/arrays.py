"""Lets the solver be written once, for PyTorch's tensors on any device and for NumPy's arrays.

A language model is solved on tensors. A graph is solved on arrays, since the base install has no PyTorch. The solver
calls only what both libraries spell alike, and takes the rest from here.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from calibrant.support.parallel import even_slices

Array = Any
"""A NumPy array or a PyTorch tensor."""


def library_of(array: Array) -> Any:
    """The module `numpy` or `torch`."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def is_on_cpu(array: Array) -> bool:
    return library_of(array) is np or array.is_cpu


def to_numpy(array: Array) -> np.ndarray:
    """On the CPU the two share their memory."""
    return array if library_of(array) is np else array.cpu().numpy()


def beside(like: Array, values: np.ndarray) -> Array:
    """These values in the library and on the device of `like`."""
    return library_of(like).asarray(values, device=like.device)


def zeros_beside(like: Array, *shape: int) -> Array:
    """Zeros in the library, on the device and of the type of `like`."""
    return library_of(like).zeros(shape, dtype=like.dtype, device=like.device)


def dtype_for(like: Array, dtype: DTypeLike) -> Any:
    """What the library of `like` calls one of NumPy's types."""
    library = library_of(like)
    return np.dtype(dtype) if library is np else getattr(library, np.dtype(dtype).name)


def cast(array: Array, dtype: DTypeLike) -> Array:
    return library_of(array).asarray(array, dtype=dtype_for(array, dtype))


def contiguous(array: Array) -> Array:
    return np.ascontiguousarray(array) if library_of(array) is np else array.contiguous()


def copied(array: Array) -> Array:
    """A contiguous copy."""
    return np.array(array, order="C") if library_of(array) is np else zeros_beside(array, *array.shape).copy_(array)


def repeated(array: Array, times: int) -> Array:
    """Each column of a matrix this many times in a row."""
    return array.repeat(times, axis=1) if library_of(array) is np else array.repeat_interleave(times, dim=1)


def looked_up(table: Array, indices: Array) -> Array:
    """The entries of a vector at these indices, which may be of any real type."""
    indices = cast(indices, np.int32)
    return (
        table.take(indices) if library_of(table) is np else table.index_select(0, indices.flatten()).view(indices.shape)
    )


def product(left: Array, right: Array) -> Array:
    """A large matrix product. On AMD's processors, NumPy's BLAS is much faster than PyTorch's."""
    if not is_on_cpu(left):
        return left @ right
    return beside(left, to_numpy(left) @ to_numpy(right))


def tiles(like: Array, count: int, most: int) -> list[slice]:
    """Cuts an axis into tasks for a CPU's cores. Any other device spreads one large operation by itself."""
    return even_slices(count, most if is_on_cpu(like) else max(count, 1))
