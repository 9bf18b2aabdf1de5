"""Chooses a layer's damping, and the strength of its correction, by how well they serve rows that are left out.

The rows that are left out come in *folds*, one for each kind of text, and each fold counts alike. So a setting that
suits one kind only loses. The sums that are given include the folds, whose share is taken out here.

Damping. With H = L D L', error feedback turns independent rounding errors e into the weight errors e L^-1. On rows X
the output's error is then in proportion to |L^-1 X'|^2, which needs no weights and no rounding.

Strength. The correction is a ridge regression of the missing output T on X. With A = X H^-1 X' on a fold, and r the
fold's residual, the regression on all other rows leaves (I - A)^-1 r there (Hastie et al., "The Elements of Statistical
Learning", 7.10). The strength is the multiple of that regression's prediction that is nearest to T.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from calibrant.core.algorithms.damping import STRONG, Damping
from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.algorithms.low_bit import USUAL_STRENGTH
from calibrant.core.numerics.arrays import Array, beside, library_of, product, to_numpy, zeros_beside
from calibrant.core.stats import GramStats, InputRows
from calibrant.support.parallel import parallel_map

# A factor takes the cube of the columns, so dampings are tried on a sample. `Damping` adds what a wider layer needs.
_SAMPLED_COLUMNS = 512
_SAMPLED_OUTPUTS = 64  # of each weight
_FOLD_ROWS = 512  # more choose more surely, and take the cube of that in time
_FEWEST_FOLD_ROWS = 16
# The values that are tried. The error changes by about 1% between the best and its neighbours.
_OWN = (0.01, 0.03, 0.1, 0.3, 1.0)
_TYPICAL = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
# The text that a model serves is further from the calibration's than the folds are, and the descent fits more closely
# than feedback alone. On SmolLM2-135M, this much more than the best shrinkage lowers the KL divergence by 4%.
_MARGIN = 3
# A row this many times the median's norm, as a text's first token gives, would decide alone.
_OUTLIER = 4.0


def fold_of(rows: InputRows, count: int) -> InputRows:
    """The rows to leave out of one kind of text, which has `count` in all. `rows` are its last `fold_size` or more."""
    return rows.select(slice(len(rows.values) - fold_size(count), None)).finite()


def fold_size(count: int) -> int:
    return min(count // 4, _FOLD_ROWS)


def validated(
    gram: GramStats, folds: Sequence[InputRows], weights: Sequence[Array], block_size: int, gain: np.ndarray | None
) -> tuple[Hessian, float]:
    """The Hessian with the best damping, and the best strength. Without folds to go by, both are the usual ones.

    Args:
        gram: The sums over all rows.
        folds: Some of those rows.
        weights: The matrices that read this input, for the input times the gain.
        block_size: That of the format which is rounded first, whose factor serves here too.
        gain: A factor for each channel, by which the input will be multiplied.
    """
    folds = [fold for fold in folds if len(fold.values) >= _FEWEST_FOLD_ROWS]
    usual = Hessian(gram, gain)  # it refuses sums that overflowed
    if not folds:
        return usual, USUAL_STRENGTH
    hessian = Hessian(gram, gain, best_damping(gram, [fold.values for fold in folds]))
    return hessian, best_strength(hessian, folds, weights, block_size) if hessian.has_drift else USUAL_STRENGTH


def best_damping(gram: GramStats, folds: Sequence[Array]) -> Damping:
    """Steps through the grid of dampings for as long as the error on the folds falls."""
    step = _column_step(gram.gram)
    samples = [fold[:, ::step] for fold in folds]
    left_out = library_of(gram.gram).vstack(samples)
    others = GramStats(gram.count - len(left_out), gram.gram[::step, ::step] - product(left_out.T, left_out))
    samples = [sample[_is_ordinary(fold)] for sample, fold in zip(samples, folds, strict=True)]

    @cache
    def error(place: tuple[int, int]) -> float:
        hessian = Hessian(others, damping=Damping(_OWN[place[0]], _TYPICAL[place[1]]))
        return sum(_share_left(hessian, sample) for sample in samples)

    best = (len(_OWN) // 2, len(_TYPICAL) // 2)
    while True:
        own, typical = best
        around = [best, (own + 1, typical), (own - 1, typical), (own, typical + 1), (own, typical - 1)]
        around = [place for place in around if 0 <= place[0] < len(_OWN) and 0 <= place[1] < len(_TYPICAL)]
        parallel_map(error, around)
        best = min(around, key=error)
        if best == (own, typical):
            return Damping(_MARGIN * _OWN[own], _TYPICAL[typical])


def share_left_by_feedback(rows: Array) -> float:
    """The share of plain rounding's output error that error feedback leaves, judged on the last quarter of the rows."""
    sample = rows[:, :: _column_step(rows)]
    seen = len(sample) - len(sample) // 4
    if len(sample) - seen < _FEWEST_FOLD_ROWS:
        return 1.0
    return min(_share_left(Hessian(GramStats.of(sample[:seen]), damping=STRONG), sample[seen:]), 1.0)


def best_strength(hessian: Hessian, folds: Sequence[InputRows], weights: Sequence[Array], block_size: int) -> float:
    library = library_of(weights[0])
    factor = hessian.factor(block_size)
    outputs = [slice(None, None, math.ceil(len(matrix) / _SAMPLED_OUTPUTS)) for matrix in weights]
    pairs = list(zip(weights, outputs, strict=True))
    sample = library.vstack([matrix[rows] for matrix, rows in pairs])
    correction = library.vstack([hessian.correction(matrix[rows], rows, block_size) for matrix, rows in pairs])

    def products_on(fold: InputRows) -> np.ndarray:
        """The prediction's product with T, and that with itself, both relative to T's."""
        missing = zeros_beside(sample, len(fold.values), len(sample))
        if fold.error is not None:
            missing += product(fold.error, hessian.without_gain(sample).T)
        if fold.output_error is not None:
            missing += library.hstack([fold.output_error[:, rows] for rows in outputs])
        residual = missing - product(fold.values, hessian.without_gain(correction).T)
        whitened = factor.innovations(hessian.in_own_units(fold.values)) / factor.diagonal[0, :, None] ** 0.5
        identity = beside(sample, np.eye(len(missing), dtype=np.float32))
        predicted = missing - library.linalg.solve(identity - product(whitened.T, whitened), residual)
        kept = _is_ordinary(fold.values) & _is_ordinary(missing)
        wanted, found = (to_numpy(each[kept]).astype(np.float64) for each in (missing, predicted))
        return np.array([np.vdot(found, wanted), np.vdot(found, found)]) / (np.vdot(wanted, wanted) or 1)

    agreement, size = np.sum(parallel_map(products_on, folds), axis=0)
    return float(np.clip(agreement / size, 0, 1)) if size > 0 else 0.0


def _share_left(hessian: Hessian, rows: Array) -> float:
    """The error that feedback with this Hessian leaves on these rows, as a share of that without feedback."""
    rows = hessian.in_own_units(rows)
    without = float((rows**2).sum())
    return float((hessian.factor(rows.shape[1]).innovations(rows) ** 2).sum()) / without if without else 1.0


def _column_step(matrix: Array) -> int:
    return math.ceil(matrix.shape[1] / _SAMPLED_COLUMNS)


def _is_ordinary(rows: Array) -> Array:
    squares = to_numpy((rows**2).sum(axis=1))
    return beside(rows, squares <= _OUTLIER**2 * np.median(squares))
