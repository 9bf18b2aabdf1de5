"""The damping and the strength that folds choose, against those that are best on fresh rows."""

import numpy as np
import pytest

from calibrant.core.algorithms.damping import STRONG
from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.algorithms.low_bit import USUAL_STRENGTH, round_blocks
from calibrant.core.algorithms.validation import best_damping, best_strength, share_left_by_feedback, validated
from calibrant.core.numerics.gguf_types import GGUF_TYPES
from calibrant.core.stats import GramStats, InputRows
from tests.support import normal

MATRIX = normal(64, 128)
Q4_0 = GGUF_TYPES["q4_0"]


def text(count, kind=0, seed=0, noise=0.1):
    """Rows that mostly lie in a few directions, which differ for each kind."""
    directions = normal(32, 128, seed=kind + 100)
    return normal(count, 32, seed=seed + 10) @ directions + normal(count, 128, seed=seed + 20, scale=noise)


def error_on(rows, hessian):
    return np.mean((rows @ (round_blocks(MATRIX, Q4_0, hessian).dequantize() - MATRIX).T) ** 2)


def test_correlations_that_hold_get_less_damping_than_the_usual():
    rows, fresh = text(2048), text(1024, seed=1)
    gram = GramStats.of(rows)
    hessian, _ = validated(gram, [InputRows(rows[-256:])], [MATRIX], 32, None)
    assert error_on(fresh, hessian) < 0.85 * error_on(fresh, Hessian(gram))


def test_correlations_that_another_kind_of_text_lacks_get_more():
    own, other = text(2048), text(256, kind=1)
    alone = best_damping(GramStats.of(own), [own[-256:]])
    mixed = best_damping(GramStats.of(np.vstack([own, other])), [own[-256:], other])
    assert mixed.own + mixed.typical > 5 * (alone.own + alone.typical)
    third = text(1024, kind=2)
    gram = GramStats.of(own)
    assert error_on(third, Hessian(gram, damping=mixed)) < 0.8 * error_on(third, Hessian(gram, damping=alone))


@pytest.mark.parametrize("predictable", [0, 0.01, 0.1])
def test_the_strength_is_that_of_a_regression_without_the_fold(predictable):
    rows = normal(512, 128, seed=1)
    error = rows @ normal(128, 128, seed=2) * predictable + normal(512, 128, seed=3, scale=0.3)
    hessian = Hessian(GramStats.of(rows, error))
    found = best_strength(hessian, [InputRows(rows[-128:], error[-128:])], [MATRIX], 32)

    damping = np.diag(512 * STRONG.diagonal(np.mean(rows**2, axis=0), 512) - np.sum(rows**2, axis=0))
    missing = error @ MATRIX.T
    others = rows[:-128]
    predicted = rows[-128:] @ np.linalg.solve(others.T @ others + damping, others.T @ missing[:-128])
    best = np.vdot(predicted, missing[-128:]) / np.vdot(predicted, predicted)
    assert found == pytest.approx(np.clip(best, 0, 1), abs=0.01)
    assert (found < 0.1, found == 1) == (predictable == 0, predictable == 0.1)


def test_a_few_huge_rows_do_not_decide():
    rows = text(2048)
    with_sinks = rows.copy()
    with_sinks[-256] = 30 * normal(128, seed=5)
    assert best_damping(GramStats.of(with_sinks), [with_sinks[-256:]]) == best_damping(
        GramStats.of(rows), [rows[-256:]]
    )


def test_without_enough_rows_to_leave_out_the_usual_values_stay():
    rows = text(40)
    hessian, strength = validated(GramStats.of(rows, rows), [InputRows(rows[-10:], rows[-10:])], [MATRIX], 32, None)
    assert strength == USUAL_STRENGTH
    np.testing.assert_array_equal(hessian.importance, Hessian(GramStats.of(rows)).importance)


@pytest.mark.parametrize("noise", [0.1, 3, 30])
def test_the_share_that_feedback_leaves_is_near_the_solvers(noise):
    rows, fresh = text(2048, noise=noise), text(1024, seed=1, noise=noise)
    hessian = Hessian(GramStats.of(rows))
    measured = error_on(fresh, hessian) / error_on(fresh, hessian.uncorrelated())
    assert share_left_by_feedback(rows) == pytest.approx(measured, rel=0.25)
