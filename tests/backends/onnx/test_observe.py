import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import calibrant
from calibrant.backends.onnx.load import load
from calibrant.backends.onnx.prepare import prepare
from calibrant.backends.onnx.segments import split
from calibrant.graph.planning.needs import Needs
from tests.backends.onnx.graphs import build
from tests.support import feeds, initializers, mlp, normal, token_feeds, transformer

NOTHING = Needs(frozenset(), frozenset())


def behind_contrib():
    layers = " ".join(f"m{i + 1} = MatMul(m{i}, w)" for i in range(6))
    text = f"""(float[N,8] x) => (float[N,8] y) {{
        g = com.microsoft.Gelu(x) skip = Abs(g) m0 = Neg(skip) {layers} y = Add(m6, skip)
    }}"""
    return build(text, w=(8, 8))


def test_float_tensors_behind_a_contrib_operator_are_observed():
    stats = calibrant.calibrate(behind_contrib(), feeds(4, 8, count=2))
    assert stats["g"].count == stats["skip"].count == 64


def test_a_model_is_cut_behind_a_contrib_operator():
    assert len(split(prepare(load(behind_contrib())).ir_model, {"y"})) == 3


def test_an_input_is_resized_to_a_size_from_an_earlier_segment():
    model = build(
        """(float[N,8] x, float[1,1,H,W] mask) => (float[N,8] y, float[1,1,N,N] resized) {
            shape = Shape(x) rows = Gather(shape, zero)
            a = MatMul(x, w) b = MatMul(a, w) y = MatMul(b, w)
            side = Reshape(rows, flat) sizes = Concat <axis = 0> (ones, side, side)
            resized = Resize(mask, "", "", sizes)
        }""",
        w=(8, 8),
        zero=np.array(0),
        flat=np.array([-1]),
        ones=np.array([1, 1]),
    )
    assert len(split(prepare(load(model)).ir_model, {"y"})) == 2
    stats = calibrant.calibrate(model, [{"x": normal(3, 8), "mask": normal(1, 1, 6, 6)}])
    assert stats["resized"].count == 9


def test_tensors_in_a_loop_with_scan_outputs_are_counted_on_every_turn():
    model = build(
        """(float[N,8] x) => (float[N,8] y) {
            z, turns = Loop <body = b (int64 i, bool go, float[N,8] state) => (bool on, float[N,8] next, float[N,8] o) {
                on = Identity(go) next = Add(state, one) o = Neg(next)
            }> (three, "", x)
            y = ReduceSum <keepdims = 0> (turns, zero)
        }""",
        one=np.float32(1),
        three=np.array(3),
        zero=np.array([0]),
    )
    stats = calibrant.calibrate(model, [np.zeros((2, 8), "f")])
    assert (stats["next"].count, stats["next"].min_val, stats["next"].max_val) == (48, 1, 3)
    assert (stats["z"].max_val, stats["y"].max_val) == (3, -6)


def test_a_trace_has_every_tensor_of_the_main_graph():
    prepared = prepare(load(transformer()))
    feed = token_feeds(1)[0]
    with prepared.observer(NOTHING) as observer:
        traced = observer.trace(feed, "a batch")
    assert traced.keys() == {*prepared.network.inputs, *prepared.network.producer}
    np.testing.assert_array_equal(traced["real"], feed["attention_mask"] == 1)
    np.testing.assert_allclose(traced["q"], traced["n"] @ initializers(transformer())["wq"], atol=1e-5)


def test_traces_are_equal_on_threads_and_after_pickling():
    feed = {"x": normal(16, 32)}
    with prepare(load(mlp())).observer(NOTHING) as observer, ThreadPoolExecutor(3) as pool:
        traces = list(pool.map(lambda _: observer.trace(feed, "a batch"), range(3)))
        pickled = pickle.dumps(observer)
    traces.append(pickle.loads(pickled).trace(feed, "a batch"))
    for other in traces[1:]:
        np.testing.assert_equal(other, traces[0])


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])
def test_no_copy_of_the_weights_outlives_an_interruption(stop, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(stop), prepare(load(mlp())).observer(NOTHING):
        assert list(tmp_path.glob("*/weights.bin"))
        raise stop
    assert not list(tmp_path.iterdir())


def test_a_stale_size_on_an_inner_tensor_is_not_enforced_at_a_cut():
    text = "(float[N,8] x) => (float[N,8] y) <float[1,8] b> { a = MatMul(x, w) b = MatMul(a, w) y = MatMul(b, w) }"
    assert calibrant.calibrate(build(text, w=(8, 8)), feeds(4, 8, count=1))["y"].count == 32


def test_a_branch_still_returns_the_scan_output_of_a_tapped_loop():
    model = build(
        """(float[2] x) => (float[T,2] y) {
            y = If <else_branch = e () => (float[T,2] once) { once = Unsqueeze(x, zero) },
                    then_branch = t () => (float[T,2] turns) {
                turns = Loop <body = b (int64 i, bool go) => (bool on, float[2] o) {
                    on = Identity(go) o = Neg(x)
                }> (three, yes)
            }> (yes)
        }""",
        three=np.array(3),
        zero=np.array([0]),
        yes=np.array(True),
    )
    stats = calibrant.calibrate(model, [np.array([1, 2], "f")])
    assert (stats["y"].count, stats["y"].min_val, stats["o"].count) == (6, -2, 6)
