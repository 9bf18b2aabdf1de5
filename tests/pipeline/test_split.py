import pytest

import calibrant
from tests.support import feeds, fragile, mlp


@pytest.mark.parametrize(("size", "count", "held_out"), [(4, 6, 8), (1, 24, 8), (8, 13, 32), (64, 30, 256)])
def test_a_third_is_held_out_and_sets_no_range(size, count, held_out):
    result = calibrant.quantize(mlp(), feeds(size, 32, count=count))
    assert (result.comparison.data, result.comparison.samples) == ("held-out", held_out)
    assert result.stats["x"].count == 32 * (size * count - held_out)


def test_too_few_samples_are_all_calibrated_on_and_the_verdict_says_so():
    result = calibrant.quantize(mlp(), feeds(2, 32, count=8))
    assert (result.comparison.data, result.stats["x"].count) == ("calibration", 16 * 32)


def test_verification_does_not_change_the_model():
    data = feeds(64, 32)
    verified = calibrant.quantize(fragile(), data, eval_data=feeds(64, 32, seed=1))
    assert any("by auto" in layer.reason for layer in verified.plan.layers)
    assert verified.model == calibrant.quantize(fragile(), data, verify=False).model


def test_shards_give_the_same_choices():
    data = feeds(64, 32)
    first, second = (calibrant.calibrate(fragile(), data, shard=(index, 2)) for index in (1, 2))
    from_shards = calibrant.quantize(fragile(), stats=second.merge(first))
    assert from_shards.model == calibrant.quantize(fragile(), data, verify=False).model
