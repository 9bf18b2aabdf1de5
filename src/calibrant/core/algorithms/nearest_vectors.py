"""The innermost loop for codebooks: the storable vector that is nearest to eight weights.

The distance is a weighted sum of squares, so the signs are the weights' own, and the magnitudes are searched apart.
Where the number of negative signs must be even and is not, the weight that minds least takes the wrong one.
"""

from __future__ import annotations

from functools import cache
from itertools import product

import numpy as np

from calibrant.core.numerics.arrays import Array, beside, library_of
from calibrant.core.numerics.codebooks import SIGN_GROUP, CodebookType
from calibrant.core.stats.compiling import kernel
from calibrant.support.parallel import even_slices

_SCORES_AT_ONCE = 1 << 26
_NEIGHBOURS = 32


def nearest_vectors(number: CodebookType, steps: Array, importance: Array) -> Array:
    """The levels for each eight weights.

    Args:
        number: The format.
        steps: Weights over their scale, with eight along the last axis.
        importance: What a squared error costs in each. It broadcasts against them.
    """
    library = library_of(steps)
    importance = library.broadcast_to(importance, steps.shape).reshape(-1, SIGN_GROUP)
    search = _search_compiled if library is np else _search_by_product
    return search(number, steps.reshape(-1, SIGN_GROUP), importance).reshape(steps.shape)


def _search_by_product(number: CodebookType, steps: Array, importance: Array) -> Array:
    """For any device. One matrix product scores all entries."""
    library = library_of(steps)
    pulls = steps * importance
    signs = library.where(pulls < 0, -1.0, 1.0)
    if number.has_even_signs:
        signs[library.arange(len(signs), device=signs.device), abs(pulls).argmin(axis=1)] *= signs.prod(axis=1)
    size = number.codebook.shape[1]
    codebook = beside(steps, number.codebook)
    terms = library.hstack([(pulls * signs).reshape(-1, size), importance.reshape(-1, size)])
    factors = library.vstack([-2 * codebook.T, codebook.T**2])
    parts = even_slices(len(terms), _SCORES_AT_ONCE // len(codebook))
    entries = library.concatenate([(terms[part] @ factors).argmin(axis=1) for part in parts])
    return codebook[entries].reshape(signs.shape) * signs


def _search_compiled(number: CodebookType, steps: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """A kernel for the CPU. It rounds each weight by itself, and scores only the entries around that point."""
    levels = np.array(steps, np.float32, order="C")
    _search(levels, np.array(importance, np.float32, order="C"), number.has_even_signs, *_neighbourhoods(number))
    return levels


@cache
def _neighbourhoods(number: CodebookType) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The magnitudes' midpoints. For each choice of magnitudes, whether it is an entry, and the nearest by column."""
    codebook = number.codebook
    magnitudes = np.unique(codebook)
    choices = np.array(list(product(magnitudes, repeat=codebook.shape[1])))
    distances = (codebook**2).sum(axis=1) - 2 * choices @ codebook.T
    nearest = codebook[np.argsort(distances, axis=1, kind="stable")[:, :_NEIGHBOURS]]
    is_entry = (nearest[:, 0] == choices).all(axis=1)
    return (magnitudes[1:] + magnitudes[:-1]) / 2, is_entry, np.ascontiguousarray(nearest.mT, np.uint8)


@kernel
def _search(
    values: np.ndarray,
    importance: np.ndarray,
    has_even_signs: bool,
    midpoints: np.ndarray,
    is_entry: np.ndarray,
    neighbours: np.ndarray,
) -> None:
    """Overwrites the steps with their levels."""
    _, size, count = neighbours.shape
    signs = np.empty(SIGN_GROUP, np.float32)
    costs = np.empty(count, np.float32)
    for row in range(len(values)):
        parity = np.float32(1)
        weakest, least_pull = 0, np.float32(np.inf)
        for k in range(SIGN_GROUP):
            signs[k] = -1 if values[row, k] < 0 else 1
            parity *= signs[k]
            pull = abs(values[row, k]) * importance[row, k]
            weakest = k if pull < least_pull else weakest
            least_pull = min(pull, least_pull)
        if has_even_signs:
            signs[weakest] *= parity

        for first in range(0, SIGN_GROUP, size):
            choice = 0
            for k in range(first, first + size):
                values[row, k] *= signs[k]
                choice *= len(midpoints) + 1
                for m in range(len(midpoints)):
                    choice += values[row, k] > midpoints[m]
            best = 0
            if not is_entry[choice]:
                costs[:] = 0
                for k in range(size):
                    value, weight = values[row, first + k], importance[row, first + k]
                    for e in range(count):
                        miss = value - np.float32(neighbours[choice, k, e])
                        costs[e] += weight * miss * miss
                least = costs[0]
                for e in range(1, count):
                    best = e if costs[e] < least else best
                    least = min(costs[e], least)
            for k in range(size):
                values[row, first + k] = neighbours[choice, k, best] * signs[first + k]
