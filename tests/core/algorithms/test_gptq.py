import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibrant import Scheme
from calibrant.core.algorithms.damping import LIGHT
from calibrant.core.algorithms.factor import HessianFactor
from calibrant.core.algorithms.gptq import factors_of_sample, round_with_feedback
from calibrant.core.algorithms.pairing import largest_pair, partners
from tests.support import correlated_rows, decibels, normal


def test_feedback_rounding_is_gptq_as_published():
    rows = correlated_rows(128, 96)
    matrix = normal(20, 96)
    hessian = LIGHT.applied_to(rows.T @ rows, 128)
    grid = Scheme("int4", granularity="channel").fit(matrix)

    order = np.argsort(-np.diag(hessian))
    weights = matrix[:, order].astype(float)
    upper = np.linalg.cholesky(np.linalg.inv(hessian[np.ix_(order, order)])).T
    for column in range(96):
        error = (weights[:, column] - grid.snap(weights[:, [column]])[:, 0]) / upper[column, column]
        weights[:, column:] -= np.outer(error, upper[column, column:])

    codes = round_with_feedback(matrix, grid, [HessianFactor.of(hessian[None])])
    np.testing.assert_array_equal(codes[:, order], grid.quantize(weights))


@pytest.mark.parametrize("width", [150, 800])
def test_a_factor_multiplies_out_to_its_hessian_and_divides_by_them(width):
    rows = correlated_rows(400, width) * np.geomspace(10, 0.1, width, dtype="f")
    hessian = LIGHT.applied_to(rows.T @ rows, 400)
    factor = HessianFactor.of(hessian[None].astype(np.float32))
    product = factor.lower[0] * factor.diagonal[0] @ factor.lower[0].T
    assert decibels(hessian[np.ix_(factor.columns, factor.columns)], product) > 100
    matrix = normal(5, width)
    assert decibels(np.linalg.solve(hessian, matrix.T).T, factor.divide(matrix)) > 70


def test_feedback_from_a_small_sample_does_not_overfit_it():
    """Independent inputs have nothing to exploit, so on new rows the error must stay near nearest rounding's."""
    matrix = normal(16, 256)
    grid = Scheme("int4", granularity="channel").fit(matrix)
    tuned = grid.dequantize(round_with_feedback(matrix, grid, factors_of_sample(normal(128, 256, seed=1))))
    assert np.sum((tuned - matrix) ** 2) < 1.6 * np.sum((grid.snap(matrix) - matrix) ** 2)


@given(st.integers(1, 9), st.sampled_from([1, 3, 9]), st.integers(0, 100))
def test_no_pair_of_codes_can_overflow_16_bits(channels, taps, seed):
    width = channels * taps
    matrix = np.abs(normal(32, width, seed=seed))
    partner = partners(width, taps)
    grid = Scheme("int8", symmetric=True, granularity="channel").fit(matrix, largest_pair(matrix, partner) / 127)
    codes = round_with_feedback(matrix, grid, factors_of_sample(correlated_rows(64, width)), partner)

    channels_last = codes.reshape(32, channels, taps).transpose(0, 2, 1).reshape(32, width).astype(int)
    sums = channels_last[:, : width // 2 * 2].reshape(32, -1, 2).sum(axis=2)
    assert 255 * np.abs(sums).max(initial=0) <= 32767
