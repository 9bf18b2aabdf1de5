"""`GramStats`: the Gram matrix of a layer's input, from which the solver takes its Hessian."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import NamedTuple

from calibrant.core.numerics.arrays import Array, library_of, product, tiles, zeros_beside
from calibrant.support.parallel import parallel_map

_TILE = 640  # columns of a sum that one thread adds to; more make faster products, and fewer of them to share out


class InputRows(NamedTuple):
    """Rows of a layer's input in the model quantized so far, and what they lack of the float model's."""

    values: Array  # X, of shape (rows, inputs)
    error: Array | None = None  # E, which the layers already quantized leave in X
    output_error: Array | None = None  # any further error that is added to the output, of shape (rows, outputs)

    @classmethod
    def joined(cls, parts: Sequence[InputRows]) -> InputRows:
        join = library_of(parts[0].values).concatenate
        return cls(*(None if arrays[0] is None else join(arrays) for arrays in zip(*parts, strict=True)))

    def select(self, rows: slice | Array) -> InputRows:
        return InputRows(*(None if array is None else array[rows] for array in self))

    def finite(self) -> InputRows:
        """Without the rows that hold NaN or infinity, or whose errors do."""
        is_finite = library_of(self.values).isfinite(sum(array.sum(axis=1) for array in self if array is not None))
        return self if is_finite.all() else self.select(is_finite)


@dataclass(frozen=True, eq=False)
class GramStats:
    """Sums over the rows X of a layer's input.

    Args:
        count: The number of rows.
        gram: X'X, of shape (inputs, inputs).
        drift: X'E, where E is the error that the layers already quantized leave in X. The weights can undo some of it.
        output_drift: The same for any further error that is added to the layer's output, of shape (inputs, outputs).
    """

    count: int
    gram: Array
    drift: Array | None = None
    output_drift: Array | None = None

    @classmethod
    def of(cls, rows: Array, error: Array | None = None, output_error: Array | None = None) -> GramStats:
        """The sums over some rows. A row is left out if it, or an error of it, holds NaN or infinity.

        Args:
            rows: X, of shape (rows, inputs).
            error: The error in X, of the same shape.
            output_error: The error added to the output, of shape (rows, outputs).
        """
        return cls.of_chunks([InputRows(rows, error, output_error)])

    @classmethod
    def of_chunks(cls, chunks: Iterable[InputRows]) -> GramStats:
        """The same sums, with one chunk in memory at a time.

        Args:
            chunks: At least one. All have the same kinds of error.
        """
        count = 0
        sums: list[Array] = []
        for chunk in map(InputRows.finite, chunks):
            width = chunk.values.shape[1]
            sums = sums or [None if each is None else zeros_beside(each, width, each.shape[1]) for each in chunk]
            _add_products(sums, chunk)
            count += len(chunk.values)
        return cls(count, *sums)


def _add_products(sums: Sequence[Array], chunk: InputRows) -> None:
    """Each tile is one thread's, so the sums do not depend on the cores. X'X needs only those of one triangle."""
    values = chunk.values
    factors: Sequence[Array] = chunk
    row_tiles = tiles(values, values.shape[1], _TILE)
    tasks = [(0, rows, columns) for rows, columns in combinations_with_replacement(row_tiles, 2)]
    for index, error in enumerate(chunk[1:], start=1):
        if error is not None:
            tasks += [(index, rows, columns) for rows in row_tiles for columns in tiles(error, error.shape[1], _TILE)]

    def add(task: tuple[int, slice, slice]) -> None:
        index, rows, columns = task
        tile = product(values[:, rows].T, factors[index][:, columns])
        sums[index][rows, columns] += tile
        if index == 0 and rows != columns:
            sums[0][columns, rows] += tile.T

    parallel_map(add, tasks)
