"""A first token that is a thousand times as large as the rest must not decide how a layer is rounded."""

import numpy as np
import pytest
from torch import nn

from calibrant.backends.torch.describe import describe, residual_name
from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.algorithms.low_bit import round_blocks
from calibrant.core.network.layers import find_layers
from calibrant.core.numerics.gguf_types import GGUF_TYPES
from calibrant.flow.gram import GroupInput, Pair, massive_row_factors
from tests.support import decibels, normal

MATRIX = normal(32, 64)
MIXING = normal(16, 64, seed=1)


def inputs(seed):
    return normal(256, 16, seed=seed) @ MIXING + normal(256, 64, seed=seed + 50, scale=0.3)


def quality(massive):
    """On ordinary rows. The first row of each batch is massive in one tensor, and 3% off in the quantized model."""
    module = nn.Linear(64, 32, bias=False)
    module.weight.data.numpy()[:] = MATRIX
    network = describe({"down": module}, "")
    [layer] = find_layers(network)
    names = {"input": layer.input, "residual": residual_name("down")}
    pairs = []
    for seed in range(8):
        exact = {names["input"]: inputs(seed + 10), names["residual"]: normal(256, 32, seed=seed + 20, scale=30)}
        rounded = {name: values.copy() for name, values in exact.items()}
        if massive:
            exact[names[massive]][0] *= 1000
            rounded[names[massive]][0] *= 970
        pairs.append(Pair(exact, rounded))
    gram = GroupInput(network, [layer], pairs, has_massive_rows=True).gram()
    return decibels(
        inputs(99) @ MATRIX.T, inputs(99) @ round_blocks(MATRIX, GGUF_TYPES["q4_0"], Hessian(gram)).dequantize().T
    )


@pytest.mark.parametrize("massive", ["input", "residual"])
def test_ordinary_rows_lose_nothing_to_a_massive_one(massive):
    assert quality(massive) > quality(None) - 0.5


@pytest.mark.parametrize(
    "rows", [normal(50, 64), np.eye(9, 4, dtype="f"), np.zeros((0, 4), "f")], ids=["ordinary", "mostly zero", "none"]
)
def test_other_rows_stay_as_they_are(rows):
    assert np.all(massive_row_factors(rows) == 1)
