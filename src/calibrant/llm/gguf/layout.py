"""`GgufLayout`: which of a checkpoint's rows each tensor of its GGUF file holds.

There are two ways to one: `builtin` knows four families by their names, and `template` finds any other by its values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from calibrant.llm.container import MatrixRole
from calibrant.llm.gguf.header import Header, Keys

FloatRows = Callable[[slice], np.ndarray]


class Part(NamedTuple):
    """Some rows of one of the checkpoint's tensors, in one of the file's."""

    name: str
    rows: np.ndarray  # their numbers in the former
    places: np.ndarray  # and in the latter, where the rows of a stack of experts are counted through


@dataclass(frozen=True, eq=False)
class FileTensor:
    """One tensor of the file. It is made of `parts`, with zeros in rows that none fills, or else it is `fixed`.

    Args:
        name: llama.cpp's name for it.
        shape: As NumPy has it.
        parts: Of matrices, whose type it takes, or of one vector.
        fixed: Gives its bytes.
        type: Its type, unless it is made of matrices.
    """

    name: str
    shape: tuple[int, ...]
    parts: Sequence[Part] = ()
    fixed: Callable[[], np.ndarray] | None = None
    type: str = "f32"

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])


@dataclass(frozen=True, eq=False)
class Matrix:
    """A matrix whose type can be chosen.

    Args:
        shape: Its outputs and inputs.
        role: What it does.
        read: Gives some of its rows in float, with the columns in the checkpoint's order.
        is_transposed: The checkpoint stores it as (inputs, outputs).
        column_order: The checkpoint's column for each of the file's, where they differ.
    """

    shape: tuple[int, ...]
    role: MatrixRole
    read: FloatRows
    is_transposed: bool = False
    column_order: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class GgufLayout:
    """All of a GGUF file but for its matrices' types and codes.

    Args:
        keys: The file's keys.
        tensors: Its tensors, in order.
        matrices: By the checkpoint's name, or by the file's for one that has no match in the checkpoint.
        left_in_float: The checkpoint's other matrices that the file holds, each with the reason.
        differences: Tells what a file's header would make llama.cpp compute otherwise than the checkpoint.
    """

    keys: Keys
    tensors: Sequence[FileTensor]
    matrices: Mapping[str, Matrix]
    left_in_float: Mapping[str, str] = field(default_factory=dict)
    differences: Callable[[Header], Iterable[str]] = lambda header: ()

    def matrix_tensors(self) -> list[FileTensor]:
        return [tensor for tensor in self.tensors if tensor.parts and tensor.parts[0].name in self.matrices]

    def places_of(self) -> dict[str, list[tuple[FileTensor, Part]]]:
        """Where the rows of each of the checkpoint's tensors are."""
        places: dict[str, list[tuple[FileTensor, Part]]] = {}
        for tensor in self.tensors:
            for part in tensor.parts:
                places.setdefault(part.name, []).append((tensor, part))
        return places


def whole(name: str, row_count: int) -> Part:
    """All rows of a tensor, in their order."""
    rows = np.arange(row_count)
    return Part(name, rows, rows)
