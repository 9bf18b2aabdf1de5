import numpy as np
import pytest

import calibrant
from tests.support import build, decibels, feeds, initializers, mlp, normal, session


@pytest.mark.parametrize(
    "attributes",
    ["pads = [2, 0, 1, 1], strides = [2, 1], dilations = [1, 2]", 'auto_pad = "SAME_LOWER", strides = [2, 3]'],
)
def test_sampled_patches_are_the_rows_that_the_convolution_multiplies(attributes):
    model = build(f"(float[2, 3, 7, 8] x) => (float[] y) {{ y = Conv <{attributes}> (x, w) }}", w=(1, 3, 2, 3))
    feed = {"x": normal(2, 3, 7, 8)}
    (sample,) = (channels for view, channels in calibrant.calibrate(model, [feed])._channels.items() if view.window)
    products = sample.rows() @ initializers(model)["w"].ravel()
    assert decibels(np.sort(session(model).run(None, feed)[0].ravel()), np.sort(products)) > 45


def test_the_sample_is_not_biased_against_repeated_rows():
    data = feeds(400, 32)
    for feed in data:
        feed["x"][:300] = 1
    (rows,) = (c.rows() for view, c in calibrant.calibrate(mlp(), data)._channels.items() if view.tensor == "x")
    assert (len(rows), np.mean(rows[:, 0] == 1)) == (1024, pytest.approx(0.75, abs=0.05))
