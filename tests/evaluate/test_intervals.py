"""Intervals, against populations whose truth is known."""

import numpy as np
import pytest

from calibrant.evaluate.intervals import Sampling, ratio
from tests.evaluate.tasks.judging import judge, noisy
from tests.support import normal

RANDOM = np.random.default_rng(0)
CLOSE_CALLS = RANDOM.normal(0, 15, 50_000)
ERRORS = {
    "even": RANDOM.chisquare(10, 50_000),
    "skewed": RANDOM.lognormal(0, 1.5, 50_000),
    "in a few close calls": np.square(np.tanh(CLOSE_CALLS) - np.tanh(noisy(CLOSE_CALLS, 0.25))) + 1e-5,
    "in close calls alone": np.square(np.tanh(2 * CLOSE_CALLS) - np.tanh(noisy(2 * CLOSE_CALLS, 0.25))),
}


def independent(count):
    return Sampling(range(count), range(count))


def holds(estimate, truth):
    return estimate.interval[0] <= truth <= estimate.interval[1]


@pytest.mark.parametrize("errors", ERRORS.values(), ids=ERRORS)
def test_the_interval_of_an_error_holds_the_truth(errors):
    sampling = independent(40)
    draws = np.random.default_rng(1).choice(errors, (150, 40))
    assert np.mean([holds(sampling.loss(draw), errors.mean()) for draw in draws]) >= 0.9


def test_an_even_error_has_a_narrow_interval_that_shrinks():
    widths = [np.ptp(independent(count).loss(ERRORS["even"][:count]).interval) / 10 for count in (40, 4000)]
    assert (widths[0] < 0.5, widths[1] < 0.05) == (True, True)


def test_a_share_has_the_exact_interval():
    """Clopper and Pearson's for 45 of 50 is 0.782 to 0.967."""
    assert independent(50).share(np.arange(50) >= 5, np.ones(50)).interval == pytest.approx((0.782, 0.967), abs=0.012)


def test_any_statistic_has_an_interval_that_holds_the_truth():
    sampling = independent(30)
    draws = np.random.default_rng(2).normal(3, 1, (100, 30))
    assert np.mean([holds(sampling.estimate(ratio(draw**2, draw)), 10 / 3) for draw in draws]) >= 0.9


def test_repeated_samples_count_once():
    errors = ERRORS["even"][:5]
    repeated = Sampling([*range(5)] * 20, range(100))
    assert repeated.distinct == 5
    assert repeated.loss(np.tile(errors, 20)).interval == pytest.approx(independent(5).loss(errors).interval)
    assert repeated.share(np.ones(100), np.ones(100)).interval[0] < 0.6


def test_batches_of_like_samples_widen_the_interval():
    random = np.random.default_rng(3)
    in_batches = Sampling(range(80), np.arange(80) // 8)
    draws = [random.chisquare(10, 10).repeat(8) + random.random(80) for _ in range(100)]
    assert np.mean([holds(in_batches.loss(draw), 10.5) for draw in draws]) >= 0.9
    assert np.mean([holds(independent(80).loss(draw), 10.5) for draw in draws]) < 0.75


@pytest.mark.parametrize(("classes", "error"), [(2, 0.05), (10, 0.02), (100, 0.02), (10, 0.3)])
def test_margins_give_a_narrower_interval_than_the_count_and_still_hold_the_truth(classes, error):
    want = normal(20_000, classes)
    got = noisy(want, error)
    truth = np.mean(want.argmax(1) == got.argmax(1))
    by_margins = []
    by_count = []
    for rows in np.arange(60 * 32).reshape(60, 32):
        by_margins.append(judge({"logits": want[rows]}, {"logits": got[rows]}).task.interval)
        by_count.append(judge({"y": want[rows].argmax(1)}, {"y": got[rows].argmax(1)}, producer="ArgMax").task.interval)
    low, high = np.transpose(by_margins)
    assert np.mean((low <= truth) & (truth <= high)) >= 0.9
    assert np.mean(1 - low) < (0.5 if error < 0.1 else 1) * np.mean(1 - np.array(by_count)[:, 0])
