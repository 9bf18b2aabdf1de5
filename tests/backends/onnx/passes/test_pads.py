import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.onnx.graphs import build, prepared_proto
from tests.support import normal, operators

FEED = {"x": normal(2, 4, 7, 7)}
AMOUNTS = st.lists(st.integers(0, 3), min_size=4, max_size=4)


def padded(nodes, opset=17, **constants):
    return build(f"(float[N,4,7,7] x) => (float[N,C,H,W] y) {{ {nodes} }}", opset, **{"w": (6, 4, 3, 3)} | constants)


@settings(max_examples=15)
@given(AMOUNTS, AMOUNTS, st.integers(1, 2), st.integers(1, 2))
def test_a_pad_joins_the_convolutions_own(outer, own, stride, dilation):
    conv = f"Conv <pads = {own}, strides = [{stride}, 1], dilations = [1, {dilation}]>"
    model = padded(f"p = Pad(x, pads) y = {conv} (p, w)", pads=np.array([0, 0, *outer[:2], 0, 0, *outer[2:]]))
    assert operators(prepared_proto(model, FEED)) == {"Conv": 1}


@pytest.mark.parametrize(
    ("nodes", "opset", "constants"),
    [
        ('p = Pad <pads = [0,0,1,0,0,0,2,1]> (x) y = Conv <auto_pad = "VALID"> (p, w)', 9, {}),
        ('p = Pad(x, pads, "", axes) y = Conv(p, w)', 18, {"pads": [1, 0, 2, 1], "axes": [-1, 2]}),
        ("n = Neg(less) p = Pad(x, n) y = Conv(p, w)", 17, {"less": [0, 0, -1, 0, 0, 0, -1, -2]}),
        ("p = Pad(x, pads) a = Conv(p, w) b = Conv(p, w) y = Max(a, b)", 17, {"pads": [0, 0, 1, 1] * 2}),
        (
            "l = Transpose <perm = [0,2,3,1]> (x) p = Pad(l, pads) f = Transpose <perm = [0,3,1,2]> (p) y = Conv(f, w)",
            17,
            {"pads": [0, 1, 0, 0, 0, 2, 1, 0]},
        ),
    ],
    ids=["attributes", "axes", "computed", "two consumers", "channels last"],
)
def test_other_spellings_are_folded(nodes, opset, constants):
    assert "Pad" not in operators(prepared_proto(padded(nodes, opset, **constants), FEED))


@pytest.mark.parametrize(
    ("nodes", "pads"),
    [
        ('p = Pad <mode = "reflect"> (x, pads) y = Conv(p, w)', [0, 0, 1, 1] * 2),
        ("p = Pad(x, pads, one) y = Conv(p, w)", [0, 0, 1, 1] * 2),
        ('p = Pad(x, pads) y = Conv <auto_pad = "SAME_UPPER"> (p, w)', [0, 0, 1, 1] * 2),
        ("p = Pad(x, pads) y = Conv(p, w)", [0, 0, -1, 1] * 2),
        ("p = Pad(x, pads) y = Conv(p, w)", [1, 0, 1, 1] * 2),
    ],
    ids=["reflecting", "with ones", "automatic", "cropping", "of the batch"],
)
def test_a_pad_that_a_convolution_cannot_do_stays(nodes, pads):
    assert "Pad" in operators(prepared_proto(padded(nodes, pads=pads, one=np.float32(1)), FEED))
