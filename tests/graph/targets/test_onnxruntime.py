"""What ONNX Runtime really runs for convolutional networks, read from its optimized graph."""

import numpy as np
import pytest

import calibrant
from tests.support import build, cnn, feeds, initializers, normal, optimized_operators, sqnr

DATA = feeds(4, 16, 12, 12)
TEST = feeds(4, 16, 12, 12, seed=1)
BETWEEN = {
    "SiLU": "s = Sigmoid(a) b = Mul(a, s)",
    "HardSwish": "s = HardSigmoid <alpha = 0.16666667> (a) b = Mul(a, s)",
    "HardSwish, spelt out": "p = Add(a, three) c = Clip(p, zero, six) m = Mul(a, c) b = Div(m, six)",
    "squeeze and excite": "g = GlobalAveragePool(a) e = Conv(g, excite) s = Sigmoid(e) b = Mul(a, s)",
    "split and concat": "l, r = Split <axis = 1> (a) b = Concat <axis = 1> (r, l)",
    "channel shuffle": "f = Reshape(a, folded) t = Transpose <perm = [0, 2, 1, 3, 4]> (f) b = Reshape(t, plain)",
    "resize and pool": "u = Resize(a, , twice) b = MaxPool <kernel_shape = [2, 2]> (u)",
    "pad": "b = Pad(a, border)",
    "channels last": """t = Transpose <perm = [0, 2, 3, 1]> (a) r = Concat <axis = 1> (t, t)
        b = Transpose <perm = [0, 3, 1, 2]> (r)""",
}
CONSTANTS = {
    "three": np.float32(3),
    "zero": np.float32(0),
    "six": np.float32(6),
    "excite": (16, 16, 1, 1),
    "folded": np.array([0, 2, 8, 12, 12]),
    "plain": np.array([0, 16, 12, 12]),
    "twice": np.float32([1, 1, 2, 2]),
    "border": np.array([0, 0, 1, 1, 0, 0, 1, 1]),
}


def sandwich(nodes, first=(16, 16, 1, 1), **more):
    used = {name: value for name, value in CONSTANTS.items() if name in nodes}
    text = f"(float[N, 16, 12, 12] x) => (float[N, 8, H, W] y) {{ a = Conv(x, w1) {nodes} y = Conv(b, w2) }}"
    return build(text, w1=first, **({"w2": (8, 16, 3, 3)} | used | more))


@pytest.mark.parametrize("between", BETWEEN)
def test_integers_go_all_the_way(between, tmp_path):
    model = sandwich(BETWEEN[between])
    result = calibrant.quantize(model, DATA, verify=False)
    running = optimized_operators(result.model, tmp_path)
    assert (running["QuantizeLinear"], running["DequantizeLinear"], running["Conv"]) == (1, 1, 0), running
    assert sqnr(model, result, TEST) > 28


@pytest.mark.parametrize(("gate", "lowest"), [("SiLU", -8), ("HardSwish", -3)])
def test_a_range_ends_where_its_consumer_stops_caring(gate, lowest):
    dead_half = np.where(np.arange(16) < 8, -90, 0).astype("f")
    model = sandwich(BETWEEN[gate])
    model.graph.node[0].input.append("bias")
    model.graph.initializer.extend(build("() => () {}", bias=dead_half).graph.initializer)
    result = calibrant.quantize(model, DATA, verify=False)
    (before,) = (entry for entry in result.plan.activations if entry.tensor == "a")
    assert before.transform or 1.3 * lowest < before.grid.range[0] < 0.6 * lowest
    assert sqnr(model, result, TEST) > 28


@pytest.mark.parametrize("weights", ["int8", "uint8", "int4"])
def test_a_convolution_with_only_its_weights_quantized_runs_as_a_float_one(weights, tmp_path, cli):
    result = calibrant.quantize(cnn(), weights=weights, activations="none")
    running = optimized_operators(result.model, tmp_path)
    assert not running.keys() & {"DequantizeLinear", "Cast", "Mul"}
    assert sqnr(cnn(), result, feeds(8, 3, 12, 12)) > (12 if weights == "int4" else 33)
    result.save(tmp_path / "q.onnx")
    assert cli("check", tmp_path / "q.onnx", "--expected", tmp_path / "goldens", "--update").out.startswith("5 ")


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_weights_are_stored_as_int8(op, gates):
    text = f"(float[6, N, 32] x) => (float[6, 1, N, 32] y) {{ y = {op} <hidden_size = 32> (x, w, r) }}"
    model = build(text, w=normal(1, 32 * gates, 32, scale=0.15), r=normal(1, 32 * gates, 32, seed=1, scale=0.15))
    result = calibrant.quantize(model, feeds(6, 4, 32))
    assert [values.dtype for values in initializers(result.model).values() if values.size > 256] == ["i1", "i1"]
    assert sqnr(model, result, feeds(6, 4, 32, seed=1)) > 35
    assert [(kernel.op, kernel.integer) for kernel in result.comparison.kernels] == [(op, False)]
