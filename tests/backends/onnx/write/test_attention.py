"""The cheaper forms of exported attention compute what the exported ones do."""

import numpy as np
import pytest

import calibrant
from tests.support import build, decibels, normal, operators, session


def attention(hidden, first="-1", extra=""):
    """As PyTorch exports scaled_dot_product_attention, with a layer after it."""
    model = build(
        f"""(float[N, 2, T, 8] x, bool[N, 1, T, T] shown) => (float[N, 2, T, 8] y, float[N, 2, T, 8] z {extra}) {{
            sizes = Shape(x)
            columns = Slice(sizes, last, end)
            rows = Slice(sizes, before_last, last)
            leading = Slice(sizes, start, before_last)
            flat_sizes = Concat <axis = 0> (first, rows, columns)
            flat = Reshape(x, flat_sizes)
            swapped = Transpose <perm = [0, 2, 1]> (flat)
            key_sizes = Concat <axis = 0> (leading, columns, rows)
            keys = Reshape(swapped, key_sizes)
            scores = MatMul(x, keys)
            mask = Where(shown, zero, hidden)
            masked = Add(scores, mask)
            p = Softmax(masked)
            lost = IsNaN(p)
            guarded = Where(lost, zero, p)
            y = MatMul(guarded, x)
            z = MatMul(y, w)
        }}""",
        w=(8, 8),
        zero=np.float32(0),
        hidden=np.float32(hidden),
        **{name: np.array([n]) for name, n in (("last", -1), ("before_last", -2), ("first", int(first)))},
        **{"start": np.array([-(2**63)]), "end": np.array([2**63 - 1])},
    )
    return model, calibrant.quantize(model, activations="none").model


FEED = {"x": normal(3, 2, 5, 8), "shown": np.tril(np.ones((3, 1, 5, 5), bool), -1)}  # the first row sees nothing


@pytest.mark.parametrize("hidden", [-np.inf, -3.4028235e38, -1e4])
def test_the_guard_and_the_reshapes_go(hidden):
    model, quantized = attention(hidden)
    assert not operators(quantized).keys() & {"IsNaN", "Reshape", "Shape"}
    assert decibels(*(session(m).run(["y"], FEED)[0] for m in (model, quantized))) > 120


def test_what_only_looks_alike_stays():
    model, quantized = attention(-np.inf, first="6", extra=", float[N, 2, T, T] p")
    assert (operators(quantized)["IsNaN"], operators(quantized)["Reshape"]) == (1, 2)
    np.testing.assert_allclose(*(session(m).run(["p"], FEED)[0] for m in (model, quantized)), atol=1e-6)
