import numpy as np
import pytest

from tests.backends.onnx.graphs import build, prepared_proto
from tests.support import normal, operators

NUMBERS = {"zero": 0, "three": [3], "five": 5, "six": 6, "sixth": 1 / 6, "deep_six": [[[6]]]}


def prepared_operators(nodes, shape="[N,8]"):
    text = f"""(float[N,8] i) => (float{shape} y) {{
        x = Mul(i, five) a = Add(three, x) c = Clip(a, zero, six) {nodes}
    }}"""
    model = build(text, **{name: np.array(value, "f") for name, value in NUMBERS.items()})
    return operators(prepared_proto(model, {"i": normal(16, 8)}))


@pytest.mark.parametrize(
    "nodes",
    [
        "g = Div(c, six) y = Mul(x, g)",
        "g = Mul(sixth, c) y = Mul(g, x)",
        "m = Mul(x, c) y = Div(m, six)",
        "m = Mul(c, x) y = Mul(m, sixth)",
        "d = Div(x, six) y = Mul(d, c)",
        "g = Div(c, six) y = Mul(i, g)",
    ],
)
def test_each_spelling_becomes_a_hard_sigmoid_and_a_product(nodes):
    assert prepared_operators(nodes) == {"Mul": 2, "HardSigmoid": 1}


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("m = Mul(x, c) y = Div(m, five)", "[N,8]"),
        ("y = Div(six, c)", "[N,8]"),
        ("y = Div(c, x)", "[N,8]"),
        ("y = Div(c, deep_six)", "[1,N,8]"),
    ],
)
def test_look_alikes_stay(nodes, shape):
    assert "HardSigmoid" not in prepared_operators(nodes, shape)
