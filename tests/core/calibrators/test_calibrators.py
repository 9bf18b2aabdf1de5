from types import SimpleNamespace

import numpy as np
import pytest

import calibrant
from calibrant import MSE, BatchPercentile, Entropy, MinMax, MovingAverage, Percentile, Scheme
from calibrant.core.calibrators import CALIBRATORS, as_calibrator, checked_range
from tests.support import feeds, mlp

AFFINE, SYMMETRIC = Scheme("uint8"), Scheme("int8", symmetric=True)
RANDOM = np.random.default_rng(0)
SAMPLES = {
    "laplace": RANDOM.laplace(size=(20, 10_000)).astype("f"),
    "relu": np.maximum(RANDOM.standard_t(5, (20, 10_000)), 0).astype("f"),
}


@pytest.fixture(params=SAMPLES)
def sample(request):
    stats = calibrant.ActivationStats()
    for batch in SAMPLES[request.param]:
        stats.update(batch)
    return SAMPLES[request.param], stats


def test_extremes(sample):
    values, stats = sample
    lows, highs = values.min(1), values.max(1)
    assert MinMax().compute_range(stats, AFFINE) == (values.min(), values.max())
    assert BatchPercentile(90).compute_range(stats, AFFINE) == pytest.approx(
        (np.percentile(lows, 10), np.percentile(highs, 90))
    )
    weights = 0.2 * 0.8 ** np.arange(19, -1, -1.0)
    weights[0] = 0.8**19
    assert MovingAverage(0.2).compute_range(stats, AFFINE) == pytest.approx((weights @ lows, weights @ highs))


def test_percentile(sample):
    values, stats = sample
    assert Percentile(99.9).compute_range(stats, AFFINE) == pytest.approx(np.percentile(values, [0.1, 99.9]), rel=2**-9)
    assert Percentile().compute_range(stats, SYMMETRIC)[1] == pytest.approx(
        np.percentile(abs(values), 99.999), rel=2**-9
    )


@pytest.mark.parametrize("scheme", [AFFINE, SYMMETRIC, Scheme("int4")], ids=str)
def test_mse_is_as_good_as_a_full_search(sample, scheme):
    values, stats = sample

    def error(low, high):
        return np.mean((scheme.grid(low, high).snap(values) - values) ** 2)

    shares = np.linspace(0.1, 1, 19)
    best = min(error(values.min() * a, values.max() * b) for a in shares for b in shares)
    assert error(*MSE().compute_range(stats, scheme)) <= 1.02 * best


def divergence(counts, cut):
    reference = counts[:cut].astype(float)
    reference[-1] += counts[cut:].sum()
    level, used = np.arange(cut) * 128 // cut, counts[:cut] > 0
    coarse = used * (np.bincount(level, counts[:cut]) / np.maximum(np.bincount(level, used), 1))[level]
    p, q = reference / reference.sum(), coarse / coarse.sum()
    return np.sum(p[used] * np.log(p[used] / q[used])) if used[-1] else np.inf


def test_entropy_is_as_good_as_a_full_search(sample):
    values, stats = sample
    magnitudes = np.abs(values[values != 0])
    counts = np.histogram(magnitudes, 2048, (0, magnitudes.max()))[0]
    found = max(np.abs(Entropy().compute_range(stats, SYMMETRIC)))
    best = min(range(128, 2049), key=lambda cut: divergence(counts, cut))
    assert found < 0.95 * magnitudes.max()
    assert found == pytest.approx(best / 2048 * magnitudes.max(), rel=0.1)


@pytest.mark.parametrize(
    "method", [MinMax(), MovingAverage(), Percentile(), BatchPercentile(), Entropy(), MSE()], ids=repr
)
@pytest.mark.parametrize("value", [0.0, 2.5, -2.5])
def test_a_constant_tensor_stays_on_the_grid(method, value):
    stats = calibrant.ActivationStats()
    stats.update(np.full(100, value))
    assert AFFINE.grid(*method.compute_range(stats, AFFINE)).snap(value) == pytest.approx(value, rel=0.01)


def test_a_users_own_calibrator_sets_the_ranges():
    class Fixed:
        def __init__(self, high):
            self.high = high

        def compute_range(self, stats, scheme):
            return 0, self.high

    assert isinstance(Fixed(1), calibrant.Calibrator)
    plan = calibrant.quantize(mlp(), feeds(8, 32), method=Fixed(5.1), verify=False).plan
    assert [entry["scale"] for entry in plan.to_dict()["activations"]] == pytest.approx([0.02] * 3)
    with pytest.raises(calibrant.CalibrantError, match="finite values"):
        calibrant.quantize(mlp(), feeds(8, 32), method=Fixed(np.nan))


class PublicOnly:
    """Statistics as a user's calibrator may use them."""

    def __init__(self, stats):
        self.__stats = stats

    def __getattr__(self, name):
        assert not name.startswith("_")
        if name in ("without_masks", "magnitudes"):
            return lambda: PublicOnly(getattr(self.__stats, name)())
        return getattr(self.__stats, name)


@pytest.mark.parametrize("name", CALIBRATORS)
def test_built_in_calibrators_need_only_public_members(sample, name):
    _, stats = sample
    method = as_calibrator(name)
    assert method.compute_range(PublicOnly(stats), SYMMETRIC) == method.compute_range(stats, SYMMETRIC)


@pytest.mark.parametrize("name", CALIBRATORS)
def test_masks_are_ignored_and_empty_statistics_refused(name):
    stats = calibrant.ActivationStats()
    with pytest.raises(calibrant.CalibrantError, match="empty"):
        as_calibrator(name).compute_range(stats, AFFINE)
    stats.update(np.r_[np.linspace(-1, 1, 5000), [-1e9] * 100])
    assert as_calibrator(name).compute_range(stats, AFFINE) == pytest.approx((-1, 1), rel=0.05)


def test_a_moving_average_takes_the_extremes_of_each_group():
    stats = calibrant.ActivationStats()
    for batch in ([-1, 4], [-2, 2], [-6, 8]):
        stats.update(batch)
    assert MovingAverage(0.25, group=2).compute_range(stats, AFFINE) == (-3, 5)


@pytest.mark.parametrize("scheme", [AFFINE, SYMMETRIC], ids=str)
def test_a_percentile_does_not_clip_all_of_a_sparse_tensor(scheme):
    stats = calibrant.ActivationStats()
    stats.update(np.r_[np.zeros(1000), 3])
    assert Percentile(99).compute_range(stats, scheme) == (0, 3)


def test_entropy_keeps_at_least_half_of_the_values():
    stats = calibrant.ActivationStats()
    stats.update(np.random.default_rng(1).uniform(0.5, 1, 20_000))
    assert Entropy().compute_range(stats, SYMMETRIC)[1] >= 0.75


def test_entropy_gives_an_unsigned_range_all_of_its_levels():
    stats = calibrant.ActivationStats()
    stats.update(SAMPLES["relu"])
    seven_bits = Scheme("uint8", reduce_range=True)
    assert Entropy().compute_range(stats, seven_bits) == Entropy().compute_range(stats, SYMMETRIC)
    assert Entropy(256).compute_range(stats, AFFINE) == (0, stats.max_val)


@pytest.mark.parametrize("result", [None, 1.0, (1, 2, 3), ("a", "b"), (2, 1)])
def test_a_result_that_is_no_range_names_the_tensor(result):
    method = SimpleNamespace(compute_range=lambda stats, scheme: result)
    with pytest.raises(calibrant.CalibrantError, match="'hidden'"):
        checked_range(method, calibrant.ActivationStats(), AFFINE, "hidden")


def test_names_and_classes():
    assert as_calibrator("Moving_Average") == MovingAverage()
    assert as_calibrator("moving-average:0.5") == MovingAverage(0.5)
    with pytest.raises(calibrant.CalibrantError, match="not a class"):
        as_calibrator(MSE)
