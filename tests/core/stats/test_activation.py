import copy
import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from calibrant import ActivationStats, CalibrantError, MinMax, Percentile, Scheme
from tests.support import normal, strict_json

tensors = arrays("f", st.integers(0, 300), elements=st.floats(width=32))
finite = arrays("f", st.integers(1, 300), elements=st.floats(-(2.0**60), 2.0**60, width=32, allow_subnormal=False))


def observed(*batches, **options):
    stats = ActivationStats()
    for batch in batches:
        stats.update(batch, **options)
    return stats


def order_free(stats):
    figures = "min_val max_val sum sum_squares count histogram nan_count inf_count"
    return [getattr(stats, name) for name in figures.split()]


def test_moments_and_extremes_match_numpy():
    batches = [normal(7, 999, seed=seed) + 3 for seed in range(4)]
    stats, values = observed(*batches), np.concatenate(batches).astype(float)
    assert (stats.min_val, stats.max_val, stats.count) == (values.min(), values.max(), values.size)
    expected = values.sum(), (values**2).sum(), values.mean(), values.var()
    assert (stats.sum, stats.sum_squares, stats.mean(), stats.variance()) == pytest.approx(expected, rel=1e-12)
    assert sum(count for _, count in stats.histogram) == values.size


@given(st.lists(tensors, max_size=6), st.randoms())
def test_any_order_and_sharding_give_identical_statistics(batches, random):
    shuffled, cut = random.sample(batches, len(batches)), random.randint(0, len(batches))
    assert order_free(observed(*shuffled[:cut]).merge(observed(*shuffled[cut:]))) == order_free(observed(*batches))


@given(finite, st.floats(0, 100))
def test_percentiles_hold_their_bound(values, p):
    neighbours = [abs(np.percentile(values, p, method=side)) for side in ("lower", "higher")]
    assert abs(observed(values).percentile(p) - np.percentile(values.astype(float), p)) <= 2**-9 * max(neighbours)


@given(st.lists(st.sampled_from([np.nan, np.inf, -np.inf, -3.4e38, 3.4e38]), min_size=1, max_size=200))
def test_nan_infinity_and_masks_do_not_poison_a_range(poison):
    clean = normal(500)
    stats = observed(np.r_[clean, poison].astype("f"))
    for method in (MinMax(), Percentile(100)):
        assert method.compute_range(stats, Scheme()) == pytest.approx((clean.min(), clean.max()), rel=2**-8)
    assert stats.get_quantization_params()[0] == pytest.approx(np.ptp(clean) / 255, rel=2**-8)
    assert (stats.nan_count, stats.inf_count) == (np.isnan(poison).sum(), np.isinf(poison).sum())


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_types_and_layouts(dtype):
    values = normal(20, 30).astype(dtype)[::2, ::-3].T
    assert observed(values, values[:0]) == observed(np.ascontiguousarray(values, "f"))


def test_averages_move_once_an_update_and_can_shrink():
    stats = observed([-4, 0, 8], [-2, 1, 1, 1, 4], ema_decay=0.25)
    assert (stats.ema_min, stats.ema_max) == (-3.5, 7.0)


def test_parameters_have_none_of_the_originals_flaws():
    uniform = observed(np.linspace(-3, 1, 100_001))
    scale, zero_point = uniform.get_quantization_params(False, 8, 99)
    assert (scale, zero_point) == (pytest.approx(3.92 / 255, rel=0.01), pytest.approx(193, abs=1))
    assert uniform.get_quantization_params(True, 8, 100) == (pytest.approx(3 / 127), 0)
    assert observed([10, 11]).get_quantization_params() == (pytest.approx(11 / 255), 0)
    assert observed([5] * 90, np.linspace(100, 200, 10)).percentile(50) == pytest.approx(5, rel=2**-9)


def test_a_fraction_as_a_clipping_level_names_the_unit():
    for use in (lambda: observed([1, 2]).get_quantization_params(percentile=0.99), lambda: Percentile(0.99)):
        with pytest.raises(CalibrantError, match=r"in percent.*write 99"):
            use()


@given(st.lists(tensors, max_size=3))
def test_json_round_trip(batches):
    stats = observed(*batches)
    again = ActivationStats.from_json(stats.to_json())
    assert strict_json(stats.to_json())["count"] == stats.count
    assert (order_free(again), again.ema_min, again.ema_max) == (order_free(stats), stats.ema_min, stats.ema_max)


def test_merge_and_copy_leave_the_original_alone():
    first = observed([1.0])
    for other in (first.merge(observed([5.0])), first.copy(), copy.copy(first), copy.deepcopy(first)):
        other.update([9.0])
    assert first == observed([1.0])


def test_empty_statistics():
    empty = ActivationStats()
    assert (empty.min_val, empty.max_val, empty.mean(), empty.variance()) == (np.inf, -np.inf, 0, 0)
    with pytest.raises(CalibrantError, match="empty"):
        empty.get_quantization_params()


@given(finite, st.floats(0, 100))
def test_magnitudes_are_the_statistics_of_the_absolute_values(values, p):
    found, expected = observed(values).magnitudes(), observed(np.abs(values))
    assert (found.count, found.max_val) == (expected.count, expected.max_val)
    figures = [(stats.min_val, stats.sum, stats.sum_squares, stats.percentile(p)) for stats in (found, expected)]
    assert figures[0] == pytest.approx(figures[1], rel=2**-8)


def test_rebinning_is_numpys_histogram_without_zeros_and_with_the_tails_at_its_ends():
    values = normal(20_000)
    edges = [-1, -0.3, 0.1, 0.7, 2]
    expected, _ = np.histogram(np.clip(values, -1, 2), edges)
    counts = observed(values, np.zeros(5000)).rebin(edges)
    np.testing.assert_allclose(counts, expected, atol=5)
    assert counts.sum() == pytest.approx(20_000)


@pytest.mark.parametrize("edges", [[], [1], [2, 1], [[0, 1], [2, 3]], [0, np.nan]])
def test_rebinning_refuses_bad_edges(edges):
    with pytest.raises(CalibrantError, match="ascending"):
        observed([1.0]).rebin(edges)


@pytest.mark.parametrize(
    "change",
    [{"version": 2}, {"bins": [2, 1]}, {"counts": [1, 0]}, {"min_val": 9}, {"updates": [[1]]}, {"zeros": None}],
)
def test_json_that_counting_cannot_give_is_refused(change):
    document = json.loads(observed([1.0, 2.0]).to_json())
    with pytest.raises(CalibrantError, match="The statistics' text"):
        ActivationStats.from_json(json.dumps(document | change))
