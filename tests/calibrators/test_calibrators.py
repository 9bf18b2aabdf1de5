import numpy as np
import pytest

import calibrant
from calibrant import MSE, BatchPercentile, Entropy, MinMax, MovingAverage, Percentile, Scheme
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
