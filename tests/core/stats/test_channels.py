import numpy as np
import pytest

import calibrant
from calibrant.core.stats import ChannelStats, View, Window, row_samples
from tests.support import build, decibels, feeds, initializers, mlp, normal, session


@pytest.mark.parametrize(
    "attributes",
    [
        "pads = [2, 0, 1, 1], strides = [2, 1], dilations = [1, 2]",
        'auto_pad = "SAME_LOWER", strides = [2, 3]',
        'auto_pad = "SAME_UPPER", strides = [2, 3]',
    ],
)
def test_sampled_patches_are_the_rows_that_the_convolution_multiplies(attributes):
    model = build(f"(float[2, 3, 7, 8] x) => (float[] y) {{ y = Conv <{attributes}> (x, w) }}", w=(1, 3, 2, 3))
    feed = {"x": normal(2, 3, 7, 8)}
    (sample,) = (channels for view, channels in row_samples(calibrant.calibrate(model, [feed])).items() if view.window)
    products = sample.rows() @ initializers(model)["w"].ravel()
    assert decibels(np.sort(session(model).run(None, feed)[0].ravel()), np.sort(products)) > 45


def test_the_sample_is_not_biased_against_repeated_rows():
    data = feeds(400, 32)
    for feed in data:
        feed["x"][:300] = 1
    (rows,) = (c.rows() for view, c in row_samples(calibrant.calibrate(mlp(), data)).items() if view.tensor == "x")
    assert (len(rows), np.mean(rows[:, 0] == 1)) == (1024, pytest.approx(0.75, abs=0.05))


@pytest.mark.parametrize("axis", [1, -1])
def test_extremes_cover_every_row_and_not_only_the_sample(axis):
    batches = [normal(4, 5, 37, seed=seed) for seed in range(3)]
    channels = ChannelStats(capacity=6)
    for seed, batch in enumerate(batches):
        channels.update(View("x", axis), batch, seed * 2**40)
    rows = np.moveaxis(np.concatenate(batches), axis, -1).reshape(-1, batches[0].shape[axis])
    np.testing.assert_array_equal([channels.low, channels.high], [rows.min(axis=0), rows.max(axis=0)])
    assert (channels.seen, channels.sampled) == (len(rows), 6)
    for row in channels.rows():
        assert np.isclose(rows, row, rtol=2**-8).all(axis=1).any()


def test_nan_and_infinity_reach_neither_the_extremes_nor_the_sample():
    channels = ChannelStats()
    channels.update(View("x", -1), np.array([[1, np.nan], [-np.inf, 8], [2, 3]], "f"), seed=0)
    assert (channels.low.tolist(), channels.high.tolist(), channels.rows().tolist()) == ([1, 3], [2, 8], [[2, 3]])


def test_a_copy_and_its_original_change_apart():
    def filled(*seeds):
        channels = ChannelStats(capacity=4)
        for seed in seeds:
            channels.update(View("x", -1), normal(50, 3, seed=seed), seed * 2**40)
        return channels

    original = filled(1)
    first, second = original.copy(), original.copy()
    original.absorb(filled(2, 3))
    first.absorb(filled(4, 5))
    for channels, seeds in [(original, (1, 2, 3)), (first, (1, 4, 5)), (second, (1,))]:
        np.testing.assert_equal(channels.arrays(), filled(*seeds).arrays())


def test_the_centre_taps_of_patches_are_the_tensors_own_rows():
    array = np.arange(24, dtype="f").reshape(1, 2, 3, 4)
    channels = ChannelStats()
    channels.update(View("x", 1, Window((3, 3), (1, 1), (1, 1), (1, 1, 1, 1))), array, seed=0)
    assert sorted(channels.rows(channels=2).tolist()) == array.reshape(2, -1).T.tolist()
