import numpy as np
import pytest

from tests.backends.onnx.graphs import build, prepared_proto
from tests.support import normal, operators


def prepared_operators(nodes, weight=(4, 4, 1, 1)):
    model = build(
        f"(float[N,4,4,4] x) => (float[N,4,4,4] y) {{ {nodes} }}",
        w=weight,
        gain=(4,),
        shift=(4,),
        variance=np.linspace(0.5, 2, 4, dtype="f"),
        column=(4, 1, 1),
    )
    return operators(prepared_proto(model, {"x": normal(3, 4, 4, 4)}))


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_all_that_is_affine_for_each_channel_joins_the_layer(kind):
    nodes = f"""c = {kind} <group = 2> (x, w) n = BatchNormalization(c, gain, shift, shift, variance)
        m = Mul(column, n) y = Add(m, column)"""
    assert prepared_operators(nodes, (4, 2, 1, 1)) == {kind: 1}


def test_a_batch_norm_that_uses_the_batch_stays():
    nodes = "c = Conv(x, w) y, m, v = BatchNormalization <training_mode = 1> (c, gain, shift, shift, variance)"
    assert "BatchNormalization" in prepared_operators(nodes)


def test_a_factor_along_another_axis_stays():
    assert "Mul" in prepared_operators("c = Conv(x, w) y = Mul(c, gain)")
