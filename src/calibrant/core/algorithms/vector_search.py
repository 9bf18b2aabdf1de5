"""Rounds one block to a codebook's vectors, in every row of a weight at once, and searches its scale.

The block's part of the output's error is (t - q)' M (t - q), where t is the weights plus the feedback from outside the
block, and M what is left of the Hessian once all columns that are rounded later have made up for this block. Its
vectors are rounded one by one, and each one's error is fed back to the rest, as in QuIP# (Tseng et al. 2024).

A vector is chosen by M's diagonal alone, and the scale by all of M.
"""

from __future__ import annotations

import numpy as np

from calibrant.core.algorithms.gptq import Span
from calibrant.core.algorithms.nearest_vectors import nearest_vectors
from calibrant.core.algorithms.scale_search import RoundedSpan
from calibrant.core.numerics.arrays import Array, beside, is_on_cpu, library_of, to_numpy, zeros_beside
from calibrant.core.numerics.blocks import Scales
from calibrant.core.numerics.codebooks import SIGN_GROUP, CodebookType

# The scales that are tried lie between these shares of the one at which the codebook has the block's mean square. A
# weight that stands out takes them further.
_SHARES = (0.84, 1.45)
_CANDIDATES = 6  # each costs one search of the whole matrix


def best_vectors(number: CodebookType, span: Span, units: Scales, places: np.ndarray) -> RoundedSpan:
    """Round a span that is one block, with the scale that costs each row least.

    Args:
        number: The format.
        span: The block.
        units: Those of its scales.
        places: Each of the span's columns' place in the block.
    """
    if library_of(span.weights) is not np and is_on_cpu(span.weights):  # NumPy starts a small operation much faster
        arrays = Span(*(None if array is None else to_numpy(array) for array in span))
        found = best_vectors(number, arrays, Scales(*map(to_numpy, units)), places)
        scale, offset, levels, cost = (beside(span.weights, each) for each in (*found.scales, found.levels, found.cost))
        return RoundedSpan(Scales(scale, offset), levels, cost)

    library = library_of(span.weights)
    block = _Block(span, np.argsort(places))
    typical = block.root_mean_square() / float(np.sqrt(np.mean(number.codebook**2)))
    lowest, highest = (share * typical for share in _SHARES)
    highest = library.maximum(highest, library.amax(abs(span.wanted), axis=0) / number.levels[-1])
    blend = beside(typical, np.linspace(0, 1, _CANDIDATES, dtype=np.float32)[:, None])
    wanted = lowest ** (1 - blend) * highest**blend
    scales = number.storable(Scales(wanted, wanted), units).scale
    levels = block.rounded(number, scales)
    # With its vectors known, each candidate takes the scale that suits them best.
    cross, square = block.products(levels)
    scales = number.storable(Scales(cross / square, wanted), units).scale
    costs = scales * (scales * square - 2 * cross)
    best = costs.argmin(axis=0)
    rows = library.arange(len(best), device=best.device)
    scale = scales[best, rows]
    return RoundedSpan(
        Scales(scale, library.zeros_like(scale)), levels[best, rows].T[beside(scale, places)], costs[best, rows]
    )


class _Block:
    """A span as t and M, with the columns in their own order and the rows first."""

    def __init__(self, span: Span, order: np.ndarray) -> None:
        self._hessian = None
        if span.lower is None:
            self._target = span.wanted[beside(span.wanted, order)].T
            self._importance = span.importance[beside(span.wanted, order)].T
            return
        lower = to_numpy(span.lower).astype(np.float64)
        hessian = ((lower * to_numpy(span.importance).T) @ lower.T)[np.ix_(order, order)]
        moved = span.weights + beside(span.weights, np.linalg.inv(lower.T).astype(np.float32)) @ (
            span.wanted - span.weights
        )
        self._target = moved[beside(moved, order)].T
        self._hessian = hessian
        self._importance = beside(moved, hessian.diagonal()[None].astype(np.float32))

    def root_mean_square(self) -> Array:
        return ((self._importance * self._target**2).sum(axis=1) / self._importance.sum(axis=1)) ** 0.5

    def rounded(self, number: CodebookType, scales: Array) -> Array:
        """The levels for each of these scales of each row, of shape (candidates, rows, columns)."""
        library = library_of(scales)
        steps = self._target / library.where(scales == 0, 1, scales)[..., None]
        if self._hessian is None:
            by_vector = (*steps.shape[:-1], -1, SIGN_GROUP)
            importance = self._importance.reshape(len(self._importance), -1, SIGN_GROUP)
            return nearest_vectors(number, steps.reshape(by_vector), importance).reshape(steps.shape)

        levels = zeros_beside(steps, *steps.shape)
        vectors = np.arange(steps.shape[-1]).reshape(-1, SIGN_GROUP)
        left = vectors[np.argsort(-self._hessian.diagonal()[vectors].sum(axis=1), kind="stable")].ravel()
        inverse = np.linalg.inv(self._hessian)
        for start in range(0, len(left), SIGN_GROUP):
            own = slice(left[start], left[start] + SIGN_GROUP)
            own_hessian = np.linalg.inv(inverse[own, own])
            importance = beside(steps, own_hessian.diagonal().astype(np.float32))
            levels[..., own] = nearest_vectors(number, steps[..., own], importance)
            shares = own_hessian @ inverse[own]  # of this vector's error, that each column takes
            steps -= (steps[..., own] - levels[..., own]) @ beside(steps, shares.astype(np.float32))
            inverse = inverse - inverse[:, own] @ shares
        return levels

    def products(self, levels: Array) -> tuple[Array, Array]:
        """q'Mt and q'Mq for these levels q."""
        if self._hessian is None:
            weighted = levels * self._importance
        else:
            weighted = levels @ beside(levels, self._hessian.astype(np.float32))
        return (weighted * self._target).sum(axis=-1), (weighted * levels).sum(axis=-1)
