"""What both containers do with a checkpoint's tensors."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import DTypeLike

from calibrant.core.numerics.arrays import to_numpy
from calibrant.core.numerics.blocks import BlockMatrix
from calibrant.errors import CalibrantError, some_names
from calibrant.llm.container import FloatCheckpoint, Slot
from calibrant.llm.shards import Shards

# Values read at a time. More saves a few calls, and takes more memory beside a large embedding.
_CHUNK_VALUES = 1 << 24


def row_chunks(shape: tuple[int, ...]) -> Iterator[slice]:
    """Slices that cover a tensor's first axis."""
    step = max(1, _CHUNK_VALUES // max(1, math.prod(shape[1:])))
    for start in range(0, shape[0], step):
        yield slice(start, min(start + step, shape[0]))


def float_tensor(source: FloatCheckpoint, shards: Shards, name: str, dtype: DTypeLike) -> np.ndarray:
    """A tensor that is not quantized: the new values in `shards` if there are any, otherwise the source's."""
    shape = source.shapes[name]
    replaced = shards.values(name)
    if replaced is not None:
        return narrowed(name, replaced.reshape(shape), dtype)
    if not shape:
        return narrowed(name, source.read(name), dtype)
    tensor = np.empty(shape, dtype)
    for rows in row_chunks(shape):
        tensor[rows] = narrowed(name, source.read(name, rows), dtype)
    return tensor


def narrowed(name: str, values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore"):
        result = values.astype(dtype)
    if (np.isinf(result) & ~np.isinf(values)).any():
        raise CalibrantError(f"{name!r} has values too large for {result.dtype}. Check the checkpoint for damage.")
    return result


def are_tied(source: FloatCheckpoint, embedding: str, head: str) -> bool:
    """Whether the embedding is the head. As in transformers, a stored head that differs wins over the config."""
    if not getattr(source.config, "tie_word_embeddings", False):
        return False
    if head not in source.shapes or embedding not in source.shapes:
        return True
    shape = source.shapes[embedding]
    if source.shapes[head] != shape:
        return False
    return all(np.array_equal(source.read(embedding, rows), source.read(head, rows)) for rows in row_chunks(shape))


def pack_slot(slot: Slot, matrices: Iterable[BlockMatrix], *, with_scales: bool) -> tuple[str, dict[str, np.ndarray]]:
    """The type of a slot's pieces, and their joined arrays: "packed", and "scale" where the two are stored apart."""
    formats = set()
    pieces = defaultdict(list)
    rows = 0
    for matrix in matrices:
        option = slot.options.get(matrix.format.name)
        is_offered = option and option.format and option.format.nbytes(slot.shape) == matrix.format.nbytes(slot.shape)
        if not is_offered or matrix.shape[1] != slot.shape[1]:
            raise ValueError(f"{slot.name} cannot take a {matrix.shape} matrix of {matrix.format}.")
        formats.add(matrix.format.name)
        rows += matrix.shape[0]
        pieces["packed"].append(matrix.pack())
        if with_scales:
            pieces["scale"].append(to_numpy(matrix.scale))
    if rows != slot.shape[0] or len(formats) != 1:
        raise ValueError(f"{slot.name} needs {slot.shape[0]} rows of one type, not {rows} of {sorted(formats)}.")
    return formats.pop(), {key: np.concatenate(arrays) for key, arrays in pieces.items()}


def check_types(slots: Mapping[str, Slot], types: Mapping[str, str]) -> None:
    """Raise unless each slot has one of its types, and fused slots agree."""
    if mismatched := sorted(slots.keys() ^ types.keys()):
        raise CalibrantError(
            f"The types and the model's matrices differ in {some_names(mismatched, 3)}. Give one each."
        )
    first_of: dict[str, str] = {}
    for name, slot in slots.items():
        if types[name] not in slot.options:
            raise CalibrantError(
                f"{name!r}, with rows of {slot.shape[1]} values, cannot be {types[name]}. "
                f"Choose from: {', '.join(slot.options)}."
            )
        first = first_of.setdefault(slot.fused, name)
        if types[first] != types[name]:
            raise CalibrantError(f"{first!r} and {name!r} run as one layer. Give both the same type.")
