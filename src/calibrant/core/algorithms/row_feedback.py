"""Error feedback between a weight's rows, so that their errors cancel in the directions that the model minds most.

An error E costs about tr(G E H E'), where G is the Gram matrix of the loss's gradients by the layer's output (YAQA,
Tseng et al. 2025). `gptq` takes G for the identity. That is far off where a few directions of the output dominate, as
in the attention's queries and keys.

So the rows are rounded in stages, the busiest first. With G = U'U + diag(d) and U of low rank, the rows B that are left
make up for the errors of the finished rows A by moving

    (G_BB)^-1 G_BA E_A  =  d_B^-1 U_B' (I + U_B d_B^-1 U_B')^-1 U_A E_A

d is damped by how well that serves gradients that are left out of G. If no damping gains enough, there is no feedback.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from calibrant.core.numerics.arrays import Array, beside, product, to_numpy, zeros_beside

# Chosen on Pythia-160M and SmolLM2-135M, by the error along gradients that were left out. Twice the stages or the rank
# lower it by less than a tenth, and take more time.
_MOST_STAGES = 12
_GROWTH = 1.6  # the finished rows grow as this power of the stages, since the busiest gain most from being apart
_ROWS_PER_STAGE = 16  # at least, on average
_ROWS_PER_DIRECTION = 6
_MOST_DIRECTIONS = 256
_DAMPINGS = (0.05, 0.4)  # the shares of G's diagonal that are tried
_TYPICAL = 0.1  # of that diagonal's median, which keeps quiet rows from taking all the error
_MOST_ERROR_LEFT = 0.85  # as a share; stages take time, and a smaller gain is lost in the later layers' corrections
_FEWEST_LEFT_OUT = 32


@dataclass(frozen=True)
class RowFeedback:
    """How one weight's rows make up for each other. The arrays have the rows in the order of rounding."""

    order: np.ndarray  # the rows' numbers
    directions: Array  # U', of shape (rows, rank)
    shares: Array  # of the same shape: what each row takes of U E, summed over all earlier stages

    @classmethod
    def of(cls, directions: Array, diagonal: np.ndarray, damping: float) -> RowFeedback:
        """From U', with the rows in the weight's order, and the diagonal of G."""
        order = np.argsort(-diagonal, kind="stable")
        directions = directions[beside(directions, order)]
        rest = (diagonal[order] - to_numpy((directions**2).sum(axis=1))).clip(min=0)
        rest += damping * diagonal[order] + _TYPICAL * np.median(diagonal) + 1e-4 * diagonal.mean()
        scaled = directions / beside(directions, rest[:, None])
        system = np.eye(directions.shape[1])
        shares = zeros_beside(directions, *directions.shape)
        for stage in reversed(list(stages_of(len(order)))):
            system += to_numpy(product(directions[stage].T, scaled[stage]))
            shares[stage] = product(scaled[stage], beside(directions, np.linalg.inv(system).astype(np.float32)))
        return cls(order, directions, shares)

    def share_left(self, gradients: Array) -> float:
        """The error that is left along these gradients, as a share of that without feedback."""
        gradients = gradients[:, beside(gradients, self.order)]
        through_later = zeros_beside(gradients, len(gradients), self.directions.shape[1])
        left = 0.0
        for stage in reversed(list(stages_of(len(self.order)))):
            effect = gradients[:, stage] + product(through_later, self.directions[stage].T)
            through_later -= product(effect, self.shares[stage])
            left += float((effect**2).sum())
        return left / float((gradients**2).sum())

    def to_arrays(self) -> Mapping[str, np.ndarray]:
        return {"order": self.order, "directions": to_numpy(self.directions), "shares": to_numpy(self.shares)}


def stages_of(rows: int) -> Iterator[slice]:
    """The places of each stage's rows in the order of rounding."""
    count = min(max(rows // _ROWS_PER_STAGE, 1), _MOST_STAGES)
    bounds = sorted({round(rows * (stage / count) ** _GROWTH) for stage in range(count + 1)})
    return (slice(start, stop) for start, stop in pairwise(bounds))


def worthwhile_feedback(gradients: Array) -> tuple[RowFeedback | None, float]:
    """The feedback, if it helps on the last quarter of these gradients, and the share of the error that it leaves.

    Args:
        gradients: Of the loss by a layer's output, with a row for each token.
    """
    seen = len(gradients) - len(gradients) // 4
    gradients = _evened(gradients)
    if len(gradients) - seen < _FEWEST_LEFT_OUT or not (gradients[:seen].any() and gradients[seen:].any()):
        return None, 1.0
    estimate = _low_rank(gradients[:seen])
    shares = {damping: RowFeedback.of(*estimate, damping).share_left(gradients[seen:]) for damping in _DAMPINGS}
    best = min(shares, key=shares.__getitem__)
    if not shares[best] <= _MOST_ERROR_LEFT:
        return None, 1.0
    return RowFeedback.of(*_low_rank(gradients), best), shares[best]


def _evened(gradients: Array) -> Array:
    """With the square roots of their norms, since a few tokens would otherwise decide G."""
    gradients = gradients / (float(abs(gradients).max()) or 1)
    norms = (gradients**2).sum(axis=1, keepdims=True) ** 0.5
    return gradients / (norms + 1e-4 * norms.mean() + 1e-30) ** 0.5


def _low_rank(gradients: Array) -> tuple[Array, np.ndarray]:
    """U' and the diagonal of G, by two steps of subspace iteration (Halko et al. 2011)."""
    rank = min(math.ceil(gradients.shape[1] / _ROWS_PER_DIRECTION), _MOST_DIRECTIONS, len(gradients))
    basis = beside(gradients, np.random.default_rng(0).standard_normal((len(gradients), rank), np.float32))
    for _ in range(2):
        basis = product(gradients, product(gradients.T, basis))
        basis = beside(gradients, np.linalg.qr(to_numpy(basis)).Q)
    return product(gradients.T, basis), to_numpy((gradients**2).sum(axis=0))
