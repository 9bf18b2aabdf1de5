"""Feedback between rows, judged by the error along gradients that it has not seen."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibrant.core.algorithms.low_bit import round_blocks
from calibrant.core.algorithms.row_feedback import RowFeedback, stages_of, worthwhile_feedback
from calibrant.core.numerics.gguf_types import GGUF_TYPES
from tests.support import decibels, normal

MATRIX = normal(192, 256)


def gradients(count, seed=0, kind=0):
    """They mostly lie in a few directions."""
    return normal(count, 8, seed=seed + 1) @ normal(8, 192, seed=kind + 50) + normal(
        count, 192, seed=seed + 9, scale=0.5
    )


@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
def test_it_leaves_the_share_of_the_error_that_it_says(name):
    feedback, share = worthwhile_feedback(gradients(1024))
    plain, staged = (
        round_blocks(MATRIX, GGUF_TYPES[name], row_feedback=each).dequantize() for each in (None, feedback)
    )
    fresh = gradients(1024, seed=1)
    assert share < 0.4
    assert np.sum((fresh @ (staged - MATRIX)) ** 2) / np.sum((fresh @ (plain - MATRIX)) ** 2) == pytest.approx(
        share, rel=0.25
    )
    assert decibels(MATRIX, staged) > decibels(MATRIX, plain) - 1


def test_a_stage_moves_as_the_least_squares_solution_for_all_rows_that_are_left():
    directions = normal(192, 8)
    diagonal = np.sum(directions**2, axis=1) + 1
    feedback = RowFeedback.of(directions, diagonal, damping=0.3)
    gram = directions @ directions.T
    np.fill_diagonal(gram, 1.3 * diagonal + 0.1 * np.median(diagonal))
    gram = gram[np.ix_(feedback.order, feedback.order)]
    stage = list(stages_of(192))[5]
    done, left = slice(stage.start), slice(stage.start, None)
    expected = np.linalg.solve(gram[left, left], gram[left, done])[: stage.stop - stage.start]
    assert decibels(expected, feedback.shares[stage] @ feedback.directions[done].T) > 55


@pytest.mark.parametrize(
    "given",
    [normal(512, 192), np.vstack([gradients(384), gradients(128, kind=1)]), np.zeros((512, 192), "f"), gradients(40)],
    ids=["no direction stands out", "the directions do not last", "no gradient", "few tokens"],
)
def test_there_is_none_where_it_does_not_show_a_gain(given):
    assert worthwhile_feedback(given) == (None, 1.0)


@pytest.mark.parametrize("size", [1e-25, 1e20])
def test_the_size_of_the_gradients_does_not_matter(size):
    _, share = worthwhile_feedback(gradients(512))
    assert worthwhile_feedback(gradients(512) * np.float32(size))[1] == pytest.approx(share, rel=0.01)


@given(st.integers(1, 30_000))
def test_the_stages_hold_each_row_once(rows):
    assert [row for stage in stages_of(rows) for row in range(rows)[stage]] == list(range(rows))
