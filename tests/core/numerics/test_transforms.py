import numpy as np
import pytest

from calibrant.core.numerics.transforms import ChannelTransform
from tests.support import normal

GAIN = np.geomspace(0.1, 10, 8, dtype="f")


@pytest.mark.parametrize("shift", [None, normal(8, seed=5)])
@pytest.mark.parametrize("bias", [None, normal(8, seed=6)])
def test_a_layer_with_a_folded_transform_computes_the_same(shift, bias):
    transform = ChannelTransform(GAIN, shift)
    rows = normal(20, 8)
    matrix = normal(8, 8)

    def layer(x, weight, offset):
        return x @ weight.T + (0 if offset is None else offset)

    output = layer(rows, matrix, bias)
    reading = layer(transform.apply(rows), *transform.fold_into_consumer(matrix, bias))
    writing = layer(rows, *transform.fold_into_producer(matrix, bias))
    np.testing.assert_allclose(reading, output, atol=1e-4)
    np.testing.assert_allclose(writing, (output - (0 if shift is None else shift)) * GAIN, atol=1e-4)


def test_channels_on_any_axis():
    images = normal(2, 8, 3, 3)
    np.testing.assert_array_equal(ChannelTransform(GAIN).apply(images, axis=1), images * GAIN[:, None, None])
