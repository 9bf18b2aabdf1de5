import numpy as np
import pytest

from calibrant import ActivationStats
from tests.support import normal

SCORES = normal(5000)


def observed(*parts):
    stats = ActivationStats()
    stats.update(np.concatenate(parts))
    return stats


@pytest.mark.parametrize("mask", [-1e4, -65504, -1e9, -3.4e38])
def test_masks_are_left_out_of_every_figure(mask):
    real = observed(SCORES, SCORES + np.float32(mask)).without_masks()
    expected = SCORES.min(), SCORES.max()
    assert real.count == len(SCORES)
    assert (real.min_val, real.max_val) == pytest.approx(expected, rel=2**-8)
    assert real.batch_extremes[0] == pytest.approx(expected, rel=2**-8)
    assert real.variance() == pytest.approx(SCORES.var(), rel=2**-8)


def test_a_mask_of_zeros_and_a_large_number_leaves_the_zeros():
    assert observed(np.zeros(9), np.full(9, -1e9)).without_masks().histogram == [(0, 9)]


@pytest.mark.parametrize(
    "parts",
    [
        pytest.param([SCORES * 1e9], id="wide"),
        pytest.param([SCORES, [-1e6] * 3], id="rare"),
        pytest.param([SCORES[:20], [-1e6]], id="single"),
        pytest.param([SCORES, [-5e3] * 500], id="mild"),
        pytest.param([SCORES * 100, [-1e4] * 500], id="near"),
        pytest.param([SCORES, np.linspace(-2e6, -1e6, 500)], id="loose"),
        pytest.param([SCORES, [1e6] * 500], id="positive"),
        pytest.param([[-3.4e38] * 5], id="nothing else"),
    ],
)
def test_other_large_values_are_real(parts):
    stats = observed(*parts)
    assert stats.without_masks() is stats
