"""Ranges for samples that were not seen, from what leaving out a batch shows."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import calibrant
from calibrant.core.algorithms.noise import choose_range
from calibrant.core.algorithms.sensitivity import Sensitivity
from calibrant.core.algorithms.tails import Profile
from calibrant.core.numerics import Scheme
from calibrant.core.stats import ChannelStats, View
from tests.support import build, normal, sqnr


def statistics(batches):
    stats = ChannelStats()
    for seed, batch in enumerate(batches):
        stats.update(View("x", -1), batch, seed)
    return stats


@given(st.integers(0, 1000), st.integers(0, 6))
def test_the_next_extremes_are_those_of_the_other_batches_however_they_are_merged(seed, cut):
    batches = normal(6, 5, 3, seed=seed)
    merged = statistics(batches[cut:])
    merged.absorb(statistics(batches[:cut]))
    assert merged.next_high.tolist() == np.sort(batches.max(axis=1), axis=0)[-2].tolist()
    assert merged.next_low.tolist() == np.sort(batches.min(axis=1), axis=0)[1].tolist()


def test_values_that_come_sample_by_sample_get_more_room_than_the_same_ones_mixed():
    by_sample = normal(12, 1, 64) + normal(12, 200, 64, seed=1, scale=0.05)
    mixed = np.random.default_rng(0).permutation(by_sample.reshape(-1, 64)).reshape(by_sample.shape)
    wide, narrow = (
        choose_range(Profile.of(statistics(batches)), Sensitivity(np.ones(64)), Scheme("uint8"), np.ones(64))
        for batches in (by_sample, mixed)
    )
    assert wide.high - wide.low > 1.15 * (narrow.high - narrow.low)


def test_channels_that_only_one_batch_excites_get_their_range_at_run_time():
    model = build("(float[N, 256] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=(256, 64))

    def batch(seed, size):
        values = np.abs(normal(64, 256, seed=seed))
        values[seed % 64, 16 * seed % 256 :][:16] = size
        return {"x": values}

    result = calibrant.quantize(model, [batch(seed, 8) for seed in range(16)], verify=False)
    assert "no fixed range carries over" in str(result.plan.to_dict())
    assert sqnr(model, result, [batch(99, 300)]) > 25
