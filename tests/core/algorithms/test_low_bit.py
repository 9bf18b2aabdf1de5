"""AWQ, the clipping search and the compensation of drift, each judged by the layer's output in NumPy."""

import numpy as np
import pytest

from calibrant import Scheme
from calibrant.core.algorithms.bias import bias_correction
from calibrant.core.algorithms.gains import awq_gain
from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.algorithms.low_bit import clipped_grid, round_low_bit
from calibrant.core.stats import GramStats
from tests.support import decibels, normal

INT4 = Scheme("int4", granularity="block", block_size=32)
MATRIX = normal(48, 64)


def rounded(matrix, gram, scheme, *, clipping=True, feedback=True):
    hessian = Hessian(gram) if feedback else Hessian(gram).uncorrelated()
    grid, codes = round_low_bit(matrix, hessian, scheme, clipping=clipping)
    return grid.dequantize(codes)


def test_awq_protects_the_weights_of_busy_channels():
    rows = normal(512, 64) * np.where(np.arange(64) % 16 == 0, 30, 1).astype("f")
    gain = awq_gain([MATRIX], rows.T @ rows, INT4)
    scaled = INT4.fit(MATRIX / gain).snap(MATRIX / gain) * gain
    nearest = INT4.fit(MATRIX).snap(MATRIX)
    assert decibels(rows @ MATRIX.T, rows @ scaled.T) > decibels(rows @ MATRIX.T, rows @ nearest.T) + 4


def test_the_clipping_search_gives_up_a_large_weight_whose_input_is_faint():
    matrix = MATRIX.copy()
    matrix[:, ::32] = 6
    energy = np.where(np.arange(64) % 32 == 0, 1e-4, 1)

    def error(grid):
        return np.sum((grid.snap(matrix) - matrix) ** 2 * energy)

    assert error(clipped_grid(matrix, energy, INT4)) < 0.9 * error(INT4.fit(matrix))


def test_the_clipping_search_keeps_a_large_weight_whose_input_is_busy():
    matrix = MATRIX.copy()
    matrix[:, ::32] = 6
    grid = clipped_grid(matrix, np.where(np.arange(64) % 32 == 0, 1e4, 1), INT4)
    assert np.abs(grid.snap(matrix)[:, ::32] - 6).max() < 0.35


def test_rounding_uses_the_clipping_search():
    rows = normal(2048, 64)
    gram = GramStats.of(rows)
    with_search, without = (rounded(MATRIX, gram, INT4, clipping=on, feedback=False) for on in (True, False))
    assert decibels(rows @ MATRIX.T, rows @ with_search.T) > decibels(rows @ MATRIX.T, rows @ without.T) + 0.1


@pytest.mark.parametrize("where", ["input", "skip connection"])
def test_weights_undo_some_of_the_error_that_earlier_layers_left(where):
    rows, test_rows = normal(2, 2048, 64)
    distortion = normal(64, 64, scale=0.05)
    if where == "input":
        drifted = GramStats.of(rows, rows @ distortion)
    else:
        drifted = GramStats.of(rows, None, rows @ distortion @ MATRIX.T)
    wanted = (test_rows + test_rows @ distortion) @ MATRIX.T
    aware, blind = (test_rows @ rounded(MATRIX, gram, INT4).T for gram in (drifted, GramStats.of(rows)))
    assert decibels(wanted, aware) > decibels(wanted, blind) + 2.5


@pytest.mark.parametrize("groups", [1, 4])
def test_bias_correction_makes_the_mean_output_exact(groups):
    mean = normal(64 * groups, seed=3)
    nearest = INT4.fit(MATRIX).snap(MATRIX)
    inputs = np.repeat(mean.reshape(groups, 64), 48 // groups, axis=0)
    corrected = np.sum(nearest * inputs, axis=1) + bias_correction(MATRIX, nearest, mean, groups)
    np.testing.assert_allclose(corrected, np.sum(MATRIX * inputs, axis=1), atol=1e-4)
