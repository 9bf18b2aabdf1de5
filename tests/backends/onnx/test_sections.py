"""The blocks of the walk bring every layer its input, from the float model and from the rounded one."""

import numpy as np
import pytest

from calibrant.backends.onnx.load import load
from calibrant.backends.onnx.prepare import prepare
from calibrant.core.network.layers import find_layers
from calibrant.data import Data, batches
from tests.backends.onnx.graphs import build
from tests.support import initializers, normal


def inputs_of_layers(model, feed):
    """Each layer's input, in the float model and in one whose weights are all "rounded" to twice their values."""
    prepared = prepare(load(model))
    (batch,) = batches(Data([feed]), prepared.inputs)
    exact = dict(feed)
    rounded = dict(feed)
    solved = {}
    seen = {}
    for section in prepared.sections(find_layers(prepared.network), [batch]):
        with section.load(solved) as runner:
            exact |= runner.run_float(exact, batch)
            rounded |= runner.run_rounded(rounded, batch)
        exact = {name: value for name, value in exact.items() if name in section.kept}
        rounded = {name: value for name, value in rounded.items() if name in section.kept}
        solved = {layer.name: 2 * layer.matrix() for layer in section.next_layers}
        name = section.next_layers[0].input
        seen[name] = (exact[name], rounded[name]) if name in exact else None
    return seen


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


X = normal(5, 8)


def test_values_behind_a_contrib_operator_cross_cuts():
    model = build(
        """(float[N,8] x) => (float[N,8] y) {
            a = MatMul(x, u) h = Abs(a)
            k = com.microsoft.BiasGelu(h, far) n = Neg(k) b = MatMul(n, v) s = Add(b, k) y = MatMul(s, w)
        }""",
        u=(8, 8),
        v=(8, 8),
        w=(8, 8),
        far=np.full(8, 10, "f"),
    )
    weights = initializers(model)
    for factor, got in zip((1, 2), inputs_of_layers(model, {"x": X})["s"], strict=True):
        k = np.abs(X @ (factor * weights["u"])) + 10  # that far out, Gelu changes nothing
        assert_close(got, -k @ (factor * weights["v"]) + k)


def test_layers_that_share_a_weight_are_rounded_one_by_one():
    model = build("(float[N,8] x) => (float[N,8] y) { a = MatMul(x, w) b = MatMul(a, w) y = MatMul(b, w) }", w=(8, 8))
    w = initializers(model)["w"]
    assert_close(inputs_of_layers(model, {"x": X})["b"], (X @ w @ w, 4 * X @ w @ w))


@pytest.mark.parametrize("flag", [True, False])
def test_a_batch_goes_through_the_branch_that_it_takes(flag):
    model = build(
        """(float[N,8] x, bool flag) => (float[N,8] y) {
            a = MatMul(x, w)
            z = If <then_branch = t () => (float[N,8] t3) { t1 = Neg(a) t2 = MatMul(t1, w) t3 = MatMul(t2, w) },
                    else_branch = e () => (float[N,8] e2) { e1 = Abs(a) e2 = MatMul(e1, w) }> (flag)
            y = MatMul(z, w)
        }""",
        w=(8, 8),
    )
    w = initializers(model)["w"]
    seen = inputs_of_layers(model, {"x": X, "flag": np.array(flag)})
    if flag:
        assert seen["e1"] is None
        assert_close(seen["t2"], (-X @ w @ w, -4 * X @ w @ w))
        assert_close(seen["z"], (-X @ w @ w @ w, -8 * X @ w @ w @ w))
    else:
        assert seen["t1"] is None
        assert_close(seen["z"], (np.abs(X @ w) @ w, 4 * np.abs(X @ w) @ w))


def test_a_layer_in_a_loop_gets_the_rows_of_every_turn():
    model = build(
        """(float[N,8] x) => (float[N,8] y, float[2,N,8] turns) {
            z, turns = Loop <body = b (int64 i, bool go, float[N,8] state) => (bool on, float[N,8] next, float[N,8] o) {
                on = Identity(go) a = MatMul(state, u) next = MatMul(a, v) o = Identity(a)
            }> (two, "", x)
            y = MatMul(z, u)
        }""",
        u=(8, 8),
        v=(8, 8),
        two=np.array(2),
    )
    u, v = initializers(model)["u"], initializers(model)["v"]
    seen = inputs_of_layers(model, {"x": X})
    assert_close(seen["a"][0], np.concatenate([X @ u, X @ u @ v @ u]))
    assert_close(seen["a"][1], np.concatenate([2 * X @ u, 4 * X @ u @ v @ u]))  # v is not solved yet
    assert_close(seen["z"][1], 16 * X @ u @ v @ u @ v)


def test_a_sequence_crosses_cuts_even_when_empty():
    model = build(
        """(float[N,8] x) => (float[N,8] y) {
            none = SequenceEmpty() a = MatMul(x, w) one = SequenceInsert(none, a) b = MatMul(a, w)
            two = SequenceInsert(one, b) both = ConcatFromSequence <axis = 0> (two) y = MatMul(both, w)
        }""",
        w=(8, 8),
    )
    w = initializers(model)["w"]
    assert_close(inputs_of_layers(model, {"x": X})["both"][0], np.concatenate([X @ w, X @ w @ w]))
