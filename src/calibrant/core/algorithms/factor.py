"""`HessianFactor`: a Hessian as L D L', with L unit lower triangular, and the systems that it solves."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from calibrant.core.numerics.arrays import Array, beside, cast, contiguous, copied, library_of, product, tiles
from calibrant.support.parallel import even_slices, parallel_map

_PANEL = 384  # columns factored in one call of LAPACK
_ROWS_AT_ONCE = 1024  # of a panel, on one thread
_SOLVED_AT_ONCE = 192  # columns of a triangular system; more make faster products, and slower inverses


@dataclass(frozen=True)
class HessianFactor:
    """The Hessian of some columns as L D L', for each group of a convolution."""

    columns: np.ndarray  # their numbers, the last to be rounded first; L and D are in this order
    lower: Array  # (groups, columns, columns)
    diagonal: Array  # (groups, columns)

    @classmethod
    def of(cls, hessian: np.ndarray, first_column: int = 0) -> HessianFactor:
        """Factor a Hessian of shape (groups, columns, columns)."""
        order = np.argsort(np.einsum("gii->i", hessian), kind="stable")
        return cls.of_sorted(hessian.take(order, 1).take(order, 2), order + first_column)

    @classmethod
    def of_sorted(cls, hessian: Array, columns: np.ndarray) -> HessianFactor:
        """Factor the Hessian of these columns, in this order. It is overwritten; only its lower half is read."""
        _cholesky_in_place(hessian)
        roots = copied(hessian.diagonal(0, 1, 2))
        hessian /= roots[:, None, :]
        return cls(columns, cast(hessian, np.float32), roots**2)

    def feedback(self, errors: Array, to: slice, of: slice) -> Array:
        """The shares that some columns take of later ones' errors, which are (groups, columns, outputs)."""
        return product(self.lower[:, of, to].mT, errors[:, of])

    def innovations(self, matrix: Array) -> Array:
        """L^-1 X' for the first group: of each column of X, what those rounded after it cannot predict."""
        result = contiguous(matrix.T)[beside(matrix, self.columns)]
        for span, inverse in self._inverses_along_diagonal:
            before = slice(span.start)
            result[span] = product(inverse, result[span] - product(self.lower[0, span, before], result[before]))
        return result

    def divide(self, matrix: Array) -> Array:
        """The matrix times the inverse of the first group's Hessian. NumPy has no solver for triangular systems."""
        result = self.innovations(matrix)
        result /= self.diagonal[0, :, None]
        for span, inverse in reversed(self._inverses_along_diagonal):
            after = slice(span.stop, None)
            result[span] = product(inverse.T, result[span] - product(self.lower[0, after, span].T, result[after]))
        return result[beside(matrix, np.argsort(self.columns))].T

    @cached_property
    def _inverses_along_diagonal(self) -> list[tuple[slice, Array]]:
        invert = library_of(self.lower).linalg.inv
        return [(span, invert(self.lower[0, span, span])) for span in even_slices(len(self.columns), _SOLVED_AT_ONCE)]


def _cholesky_in_place(hessian: Array) -> None:
    """One panel of columns at a time. The libraries' own make copies, and take either one core or all of them."""
    linalg = library_of(hessian).linalg
    width = hessian.shape[1]

    def reduced(rows: slice, panel: slice) -> Array:
        before = slice(panel.start)
        return hessian[:, rows, panel] - product(hessian[:, rows, before], hessian[:, panel, before].mT)

    def fill_below(panel: slice, inverse: Array, tile: slice) -> None:
        rows = slice(panel.stop + tile.start, panel.stop + tile.stop)
        hessian[:, rows, panel] = product(reduced(rows, panel), inverse.mT)

    for start in range(0, width, _PANEL):
        panel = slice(start, min(start + _PANEL, width))
        corner = linalg.cholesky(reduced(panel, panel))
        hessian[:, panel, panel] = corner
        if panel.stop < width:
            hessian[:, panel, panel.stop :] = 0
            below = tiles(hessian, width - panel.stop, _ROWS_AT_ONCE)
            parallel_map(partial(fill_below, panel, linalg.inv(corner)), below)
