import tracemalloc

import numpy as np
import pytest

from calibrant import (
    MSE,
    ActivationStats,
    BatchPercentile,
    CalibrantError,
    Entropy,
    MinMax,
    MovingAverage,
    Percentile,
    Scheme,
)
from calibrant.core.calibrators import groups, ranges_of_groups

BUILT_IN = [MinMax(), MovingAverage(), BatchPercentile(), Percentile(95), Entropy(), MSE()]
SCHEMES = [Scheme("int4", granularity="block"), Scheme("int8", symmetric=True, granularity="channel"), Scheme("fp8")]


def weights(count, length=64):
    """Heavy-tailed groups, among them one of each awkward kind."""
    values = np.random.default_rng(0).standard_t(3, (count, length)).astype("f")
    values[0] = 0
    values[1] = 2.5
    values[2] = np.abs(values[2])
    values[3] = -np.abs(values[3])
    values[4, 1:] = 0
    return values


def one_at_a_time(calibrator, values, scheme):
    ranges = []
    for group in values:
        stats = ActivationStats()
        stats.update(group)
        ranges.append(calibrator.compute_range(stats, Scheme(scheme.dtype, symmetric=scheme.symmetric)))
    return np.array(ranges).T


def squared_errors(values, scheme, low, high):
    grid = Scheme(scheme.dtype, symmetric=scheme.symmetric, granularity="channel").grid(low, high)
    return ((grid.snap(values) - values) ** 2).sum(axis=1)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(
    ("calibrator", "length"),
    [(MinMax(), 64), (MovingAverage(), 64), (BatchPercentile(), 64), (Percentile(95), 64), (Entropy(), 400)],
    ids=repr,
)
def test_ranges_are_those_of_compute_range(calibrator, scheme, length, monkeypatch):
    monkeypatch.setattr(groups, "_CHUNK", 500)
    values = weights(20, length)
    expected = one_at_a_time(calibrator, values, scheme)
    np.testing.assert_allclose(ranges_of_groups(calibrator, values, scheme), expected, rtol=2**-8)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_mse_is_as_good_as_compute_range_and_never_worse_than_the_extremes(scheme):
    values = weights(30)
    found = squared_errors(values, scheme, *ranges_of_groups(MSE(), values, scheme))
    expected = squared_errors(values, scheme, *one_at_a_time(MSE(), values, scheme))
    unclipped = squared_errors(values, scheme, values.min(axis=1), values.max(axis=1))
    assert 0.85 * expected.sum() < found.sum() <= 1.01 * expected.sum()
    assert (found <= unclipped * 1.0001).all()


def test_entropy_clips_nothing_in_a_block():
    values = weights(30)
    np.testing.assert_array_equal(ranges_of_groups(Entropy(), values, SCHEMES[1]), [values.min(1), values.max(1)])


@pytest.mark.parametrize("calibrator", BUILT_IN, ids=repr)
def test_blocks_need_no_statistics_of_their_own(calibrator, monkeypatch):
    monkeypatch.delattr(ActivationStats, "update")
    low, high = ranges_of_groups(calibrator, weights(3000), SCHEMES[0])
    assert low.shape == high.shape == (3000,)


def test_memory_does_not_grow_with_the_weight():
    values = weights(40_000)
    tracemalloc.start()
    ranges_of_groups(Percentile(), values, SCHEMES[1])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < values.nbytes / 2


@pytest.mark.parametrize("poison", [np.nan, np.inf, -3.4e38, -1e4])
def test_masks_and_nan_are_left_out_as_compute_range_leaves_them(poison):
    values = weights(8)
    expected = values[6, 8:].min(), values[6, 8:].max()
    values[6, :8] = poison
    low, high = ranges_of_groups(MinMax(), values, SCHEMES[0])
    assert (low[6], high[6]) == pytest.approx(expected, rel=2**-8)
    assert (low[7], high[7]) == (values[7].min(), values[7].max())


def test_a_users_subclass_is_asked_about_each_group():
    class Halved(MinMax):
        def compute_range(self, stats, scheme):
            assert scheme.granularity == "tensor"
            return stats.min_val / 2, stats.max_val / 2

    values = weights(6)
    low, high = ranges_of_groups(Halved(), values, SCHEMES[0])
    np.testing.assert_array_equal([low, high], [values.min(axis=1) / 2, values.max(axis=1) / 2])


def test_a_bad_range_names_the_tensor():
    class Backwards:
        def compute_range(self, stats, scheme):
            return 1, -1

    with pytest.raises(CalibrantError, match=r"fc\.weight"):
        ranges_of_groups(Backwards(), weights(5), SCHEMES[0], "fc.weight")
