import json
import warnings

import numpy as np
import pytest

from calibrant import MSE, ActivationStats, CalibrantError, CalibrantWarning, MinMax, MovingAverage, Scheme, Statistics
from tests.support import normal


def saved_by_trustformers(*batches, decay=0.01):
    """What its ActivationStats holds after these updates, flaws included, with float32 printed as Rust prints it."""
    histogram = [[0.0, 0] for _ in range(1000)]
    seen = np.empty(0, "f")
    for batch in batches:
        seen = np.r_[seen, batch].astype("f")
        low, high = seen.min(), seen.max()
        if low < high:
            for value in np.asarray(batch, "f"):
                slot = int((value - low) / (high - low) * 999)
                histogram[slot] = [float(str(value)), histogram[slot][1] + 1]
    ema_min = ema_max = seen[0]
    for value in seen:
        ema_min += decay * min(value - ema_min, np.float32(0))
        ema_max += decay * max(value - ema_max, np.float32(0))
    float32 = {"min_val": low, "max_val": high, "ema_min": ema_min, "ema_max": ema_max}
    sums = {"sum": seen.sum(dtype=float), "sum_squares": (seen * seen).sum(dtype=float), "count": len(seen)}
    return {name: float(str(value)) for name, value in float32.items()} | sums | {"histogram": histogram}


def read(document):
    with warnings.catch_warnings(action="error", category=CalibrantWarning):
        return ActivationStats.from_json(json.dumps(document))


@pytest.mark.parametrize("values", [normal(5000), np.maximum(normal(5000), 0), normal(5000) + 300], ids=range(3))
def test_figures_are_exact_and_percentiles_within_a_bin(values):
    document = saved_by_trustformers(values)
    stats = read(document)
    assert (stats.min_val, stats.max_val, stats.count) == (float(values.min()), float(values.max()), 5000)
    assert (stats.sum, stats.sum_squares) == (document["sum"], document["sum_squares"])
    assert (stats.ema_min, stats.ema_max) == pytest.approx((document["ema_min"], document["ema_max"]), rel=1e-7)
    for p in (0.1, 1, 25, 50, 90, 99.9):
        expected = np.percentile(values, p)
        assert abs(stats.percentile(p) - expected) <= np.ptp(values) / 999 + abs(expected) * 2**-9


def test_what_was_read_is_like_any_other_statistics():
    values = normal(5000)
    stats = read(saved_by_trustformers(values))
    assert ActivationStats.from_json(stats.to_json()) == stats
    for method in (MinMax(), MovingAverage(), MSE()):
        assert method.compute_range(stats, Scheme()) == pytest.approx((values.min(), values.max()), rel=0.1)
    stats.update([99.0])
    assert (stats.count, stats.max_val) == (5001, 99)


def test_constant_batches_that_it_never_binned_are_found_again():
    assert read(saved_by_trustformers([5.0] * 9)).histogram == [(5, 9)]
    stats = read(saved_by_trustformers([5.0] * 900, np.linspace(0, 100, 100)))
    assert (stats.count, stats.percentile(50)) == (1000, pytest.approx(5, rel=0.01))


def test_counts_from_before_the_range_grew_get_a_warning():
    document = saved_by_trustformers(normal(3000), normal(3000, seed=1, scale=10))
    with pytest.warns(CalibrantWarning, match="contradicts its sums"):
        assert ActivationStats.from_json(json.dumps(document)).count == 6000


def test_infinities_are_saved_as_null():
    empty = dict.fromkeys(["min_val", "max_val", "ema_min", "ema_max"])
    assert read(empty | {"sum": 0.0, "sum_squares": 0.0, "count": 0, "histogram": []}) == ActivationStats()
    assert read(saved_by_trustformers([1.0, 3.0]) | {"sum_squares": None}).sum_squares == 10


def test_a_calibration_of_several_layers_opens_as_statistics(tmp_path):
    layers = {"fc1": saved_by_trustformers([1.0, 2.0]), "fc2": saved_by_trustformers([-3.0, 4.0])}
    (tmp_path / "calibration.json").write_text(json.dumps(layers))
    assert dict(Statistics.load(tmp_path / "calibration.json")) == {name: read(layers[name]) for name in layers}
    assert read({"fc2": layers["fc2"]}).max_val == 4
    with pytest.raises(CalibrantError, match=r"'fc1', 'fc2'.*Statistics\.load"):
        read(layers)


@pytest.mark.parametrize(
    "change",
    [
        {"count": 1},
        {"count": -2},
        {"min_val": 7},
        {"max_val": None},
        {"histogram": [[1.0]]},
        {"histogram": [[1.0, -1]]},
    ],
)
def test_a_malformed_one_is_refused(change):
    with pytest.raises(CalibrantError, match="trustformers"):
        read(saved_by_trustformers([1.0, 2.0]) | change)
