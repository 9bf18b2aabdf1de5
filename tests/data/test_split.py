import itertools

import numpy as np
import pytest

import calibrant
from calibrant.backends.onnx.load import load
from calibrant.core.stats import sensitivities
from calibrant.data import batches, split
from calibrant.data.split import Splitter
from tests.support import feeds, fragile, mlp, normal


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


def sorted_feeds(count):
    """They get fainter towards the end."""
    return [{"x": feed["x"] * (1 - index / count)} for index, feed in enumerate(feeds(8, 32, count=count))]


def test_every_part_of_a_long_stream_is_drawn_from_all_of_it():
    splitter = Splitter(keep=True, hold_out=True, walk_share=lambda batch: 1 / 20)
    calibrated = list(splitter.sift(batches(calibrant.Data(iter(sorted_feeds(600))), load(mlp()).specs)))
    kept = splitter.split()
    positions = sorted(batch.record.position for batch in (*calibrated, *kept.held_out))
    assert positions == list(range(600))
    assert {batch.record.digest for batch in kept.held_out}.isdisjoint(kept.calibrated)
    for part in (kept.held_out, kept.tuning, kept.walking):
        thirds = np.bincount([batch.record.position // 200 for batch in part], minlength=3)
        assert thirds.max() - thirds.min() <= 2 < thirds.min()


def test_sensitivity_is_estimated_on_all_of_the_data_also_in_shards(tmp_path):
    data = sorted_feeds(90)
    whole = calibrant.calibrate(mlp(), data)
    first, *others = (calibrant.calibrate(mlp(), iter(data), shard=(index, 4)) for index in (3, 1, 4, 2))
    whole.save(tmp_path / "whole")
    first.merge(*others).save(tmp_path / "merged")
    assert (tmp_path / "whole").read_bytes() == (tmp_path / "merged").read_bytes()
    spreads = [reading[1] for reading in sensitivities(whole)["tensor:x"]]
    assert (len(spreads), min(spreads) < max(spreads) / 8) == (16, True)


def test_weights_alone_are_verified_on_all_of_the_data_and_an_endless_stream_ends(monkeypatch):
    monkeypatch.setattr(split, "_MOST_SKIMMED", 200)
    endless = ({"x": normal(8, 32, seed=index)} for index in itertools.count())
    with pytest.warns(calibrant.CalibrantWarning, match="first 200 batches of the stream"):
        result = calibrant.quantize(mlp(), endless, activations="dynamic", method="minmax")
    assert (result.comparison.data, result.comparison.samples) == ("held-out", 256)
    assert max(int(each["name"].split()[1][:-1]) for each in result.to_dict()["worst_samples"]) > 32
