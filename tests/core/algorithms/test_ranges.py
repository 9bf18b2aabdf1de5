"""The estimates behind `auto`, against errors worked out in NumPy."""

import numpy as np
import pytest

from calibrant import Scheme
from calibrant.core.algorithms.noise import choose_range, rows_that_matter
from calibrant.core.algorithms.sensitivity import Sensitivity, combine_readings, take_reading
from calibrant.core.algorithms.smoothing import SharedTensor, Smoother
from calibrant.core.algorithms.tails import Profile
from calibrant.core.stats import ChannelStats, View
from tests.support import normal

UINT8 = Scheme("uint8")
ONES = np.ones(16)


def profile_of(rows):
    channels = ChannelStats()
    channels.update(View("x", -1), rows, seed=0)
    return Profile.of(channels)


def true_error(rows, choice, costs, gain=1.0):
    scaled = (rows * gain).astype("f")
    errors = (UINT8.grid(choice.low, choice.high).snap(scaled) - scaled) / gain
    return np.mean(errors**2, axis=0) @ costs


@pytest.mark.parametrize("distribution", ["standard_normal", "laplace", "standard_exponential"])
def test_the_estimated_error_of_a_range_is_near_the_true_one_on_new_data(distribution):
    rows, new_rows = getattr(np.random.default_rng(0), distribution)(size=(2, 20_000, 16)).astype("f")
    choice = choose_range(profile_of(rows), Sensitivity(ONES), UINT8, ONES)
    assert choice.error == pytest.approx(true_error(new_rows, choice, ONES), rel=0.35)


def test_a_side_whose_clipping_does_amplification_gets_more_room():
    profile = profile_of(np.random.default_rng(0).laplace(size=(20_000, 16)).astype("f"))
    plain, wary = (
        choose_range(profile, Sensitivity(ONES, 1, amplification), UINT8, ONES) for amplification in (1, 300)
    )
    assert wary.high > 1.15 * plain.high
    assert wary.low == pytest.approx(plain.low, rel=0.2)


def test_smoothing_lowers_the_true_error_of_small_channels_that_matter():
    sizes = np.geomspace(0.01, 1, 16, dtype="f")
    rows = normal(4000, 16) * sizes
    costs = 1 / sizes.astype(float) ** 2
    smoother = Smoother([SharedTensor(profile_of(rows), UINT8, Sensitivity(costs), [])], clip=True)
    best = smoother.best()
    assert (
        true_error(rows, best.ranges[0], costs, best.gain)
        < true_error(rows, smoother.unchanged().ranges[0], costs) / 50
    )


def test_a_few_rows_stand_for_all_even_if_few_matter():
    matrix = normal(5000, 8)
    sensitivity = np.where(np.arange(5000) % 1000 == 7, 1e4, 1)
    rows, costs = rows_that_matter(matrix, sensitivity)
    assert costs @ np.abs(rows).max(axis=1) ** 2 == pytest.approx(
        sensitivity @ np.abs(matrix).max(axis=1) ** 2, rel=0.1
    )


def estimate(gradient_of):
    readings = []
    for seed in range(64):
        values = normal(1, 4, 500, seed=seed)
        signs = np.sign(normal(1, 4, 500, seed=1000 + seed))
        readings.append(take_reading(values, gradient_of(values) * signs, samples=1))
    return combine_readings(readings).sensitivity


def test_peaks_that_the_output_depends_on_are_noticed():
    even = estimate(lambda values: np.ones_like(values))
    peaks = estimate(lambda values: (values > 2).astype("f"))
    np.testing.assert_allclose(even.per_channel, 500)
    assert (
        max(even.lower_amplification, even.upper_amplification, peaks.lower_amplification)
        < 2
        < 15
        < peaks.upper_amplification
    )
