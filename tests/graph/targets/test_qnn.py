import subprocess
import sys

import numpy as np
import onnx
import pytest

import calibrant
from calibrant.backends.onnx.load import load
from calibrant.backends.onnx.maps import to_proto
from calibrant.backends.onnx.prepare import prepare
from calibrant.core.network.adaptation import Adaptation
from calibrant.graph.targets import QNN
from tests.backends.onnx.graphs import assert_same_outputs
from tests.graph.targets.running import left_to_the_cpu, on_htp, simulated_decibels, worst_decibels
from tests.support import build, decibels, feeds, normal, operators, session, sqnr

DATA = feeds(1, 8, 16, 16, count=4)
CONSTANTS = {
    **{"w": (8, 8, 1, 1), "grouped": (8, 4, 2, 2), "row": (16,), "channel": (8,), "variance": np.full(8, 0.7, "f")},
    **{"one": np.float32(1), "two": np.float32(2), "half": np.float32(0.5)},
    **{"root": np.float32(2**0.5), "inverse": np.float32(0.5**0.5), "flat": np.array([256, 8])},
    "never": np.float32(9),
    "first": np.array([[0]]),
    "positions": np.stack([np.arange(16), np.zeros(16, int)], axis=-1).reshape(1, 1, 1, 16, 2),
}
REWRITTEN = {
    "gelu": "d = Div(c, root) e = Erf(d) a = Add(e, one) p = Mul(c, a) y = Mul(p, half)",
    "gelu, halved first": "h = Mul(half, c) d = Mul(c, inverse) e = Erf(d) a = Add(one, e) y = Mul(h, a)",
    "gelu of a product": "m = Mul(c, x) d = Div(m, root) e = Erf(d) a = Add(e, one) h = Div(a, two) y = Mul(m, h)",
    "batch norm": "r = Relu(c) y = BatchNormalization(r, channel, channel, channel, variance)",
    "flat batch norm": "r = Reshape(c, flat) y = BatchNormalization(r, channel, channel, channel, variance)",
    "celu": "y = Celu <alpha = 2.0> (c)",
    "clip": "y = Clip(c, half, two)",
    "clip from below": "y = Clip(c, half)",
    "einsum": 'y = Einsum <equation = "bhid,bhjd->bhji"> (c, x)',
    "gathered mask": "k = Greater(x, never) m = GatherND(k, first) y = Where(m, c, x)",
    "attention mask": "r = Reshape(x, flat) k = Greater(r, never) m = GatherND(k, positions) y = Where(m, c, x)",
    "layer norm": "y = LayerNormalization(c, row)",
    "lrn": "y = LRN <size = 3, alpha = 0.5> (c)",
    "softsign": "y = Softsign(c)",
    "space to depth": "y = SpaceToDepth <blocksize = 2> (c)",
    "sum": "y = Sum(c)",
}
ADJUSTED = {
    "product of activations": "y = MatMul(c, x)",
    "grouped ConvTranspose": "y = ConvTranspose <group = 2> (c, grouped)",
    "narrow log": "s = Sigmoid(c) a = Add(s, one) y = Log(a)",
}


def after_a_conv(nodes):
    model = build(f"(float[1, 8, 16, 16] x) => (float[] y) {{ c = Conv(x, w) {nodes} }}", **CONSTANTS)
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def quantized(model, data=DATA, **options):
    return calibrant.quantize(model, data, target="qnn", workers=1, **{"verify": False} | options)


def rewritten(model):
    return to_proto(prepare(load(model)).adapted(Adaptation(QNN.rewrites)).ir_model)


@pytest.mark.parametrize("name", REWRITTEN)
def test_a_rewrite_keeps_the_result(name):
    model = after_a_conv(REWRITTEN[name])
    changed = rewritten(model)
    assert changed.graph.node != to_proto(prepare(load(model)).ir_model).graph.node
    assert_same_outputs(model, changed, DATA[0])


@pytest.mark.parametrize(("right", "wrong"), [("root", "two"), ("one", "two"), ("half", "one"), ("Mul(c", "Mul(x")])
def test_what_only_looks_like_gelu_stays(right, wrong):
    assert "Erf" in operators(rewritten(after_a_conv(REWRITTEN["gelu"].replace(right, wrong))))


@pytest.mark.parametrize("name", REWRITTEN | ADJUSTED)
def test_it_all_runs_on_the_htp_as_simulated(name):
    model = after_a_conv((REWRITTEN | ADJUSTED)[name])
    result = quantized(model).model
    htp = on_htp(result)
    assert not left_to_the_cpu(htp)
    simulated = simulated_decibels(model, result, DATA[0])
    assert worst_decibels(model, DATA[0], htp.run(None, DATA[0])) > min(simulated, 50) - 3 > 35


def test_what_is_left_to_the_cpu_is_predicted_and_observed():
    kinds = ["Erf", "Hardmax", "Sinh", "Trilu"]
    model = after_a_conv("e = Erf(c) s = Sinh(e) t = Trilu(s) h = Hardmax(t) y = Conv(h, w)")
    with pytest.warns(calibrant.CalibrantWarning) as caught:
        result = quantized(model, verify=True)
    assert left_to_the_cpu(on_htp(result.model)) == set(kinds)
    said = "\n".join(str(warning.message) for warning in caught)
    (observed,) = [warning for warning in result.comparison.warnings if "to the CPU" in warning]
    for kind in kinds:
        assert f"without {kind}," in said
        assert f"{kind} '{kind[0].lower()}_node'" in observed


def test_a_program_can_register_the_provider_after_calibrant_used_it(tmp_path):
    pytest.importorskip("onnxruntime_qnn")
    onnx.save(after_a_conv("y = Relu(c)"), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **DATA[0])
    program = """
import calibrant, onnxruntime, onnxruntime_qnn as qnn
print(calibrant.quantize("model.onnx", "data.npz", target="qnn"))
onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
"""
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "Qualcomm's HTP" in run.stdout


def test_small_outputs_of_a_matmul_are_as_accurate_as_large_ones():
    sizes = np.geomspace(0.01, 1, 32, dtype="f")
    model = build("(float[1, 8, 32] x) => (float[1, 8, 32] y) { y = MatMul(x, w) }", w=normal(32, 32) * sizes)
    data = feeds(1, 8, 32)
    (got,) = on_htp(quantized(model, data).model).run(None, data[0])
    assert decibels(session(model).run(None, data[0])[0] / sizes, got / sizes) > 38


@pytest.mark.parametrize(
    ("text", "shape", "activations"),
    [
        ("a = Conv(x, uneven) r = Relu(a) y = Conv(r, undoing)", (4, 16, 4, 4), "uint8"),
        ("n = LayerNormalization(x, sizes, zeros) y = MatMul(n, matrix)", (4, 16, 16), "uint16"),
    ],
)
def test_channels_are_rescaled_where_constants_can_take_the_gains(text, shape, activations):
    sizes = np.geomspace(0.02, 2, 16, dtype="f")
    weights = {"uneven": normal(16, 16, 1, 1) * sizes[:, None, None, None], "sizes": sizes, "zeros": sizes * 0}
    weights |= {
        "undoing": normal(16, 16, 1, 1, seed=1) / sizes[:, None, None],
        "matrix": normal(16, 16) / sizes[:, None],
    }
    model = build(f"(float{list(shape)} x) => (float{list(shape)} y) {{ {text} }}", **weights)
    data, test = feeds(*shape), feeds(*shape, seed=1)
    plain = quantized(
        model, data, activations=activations, recipe=calibrant.Recipe(equalization=False, smoothing=False)
    )
    result = quantized(model, data, activations=activations)
    assert operators(result.model) == operators(plain.model)
    assert sqnr(model, result, test, optimize=False) > sqnr(model, plain, test, optimize=False) + 6


def test_scores_keep_their_precision_beside_pixels():
    text = """(float[1, 8, 16, 16] x) => (float[16, 256] y) {
        c = Conv(x, w) scores = Sigmoid(c) pixels = Mul(c, side)
        joined = Concat <axis = 1> (scores, pixels) y = Reshape(joined, rows) }"""
    model = build(text, w=(8, 8, 1, 1), side=np.float32(640), rows=np.array([16, 256]))
    htp = on_htp(quantized(model).model)
    assert not left_to_the_cpu(htp)
    assert decibels(session(model).run(None, DATA[0])[0][:8], htp.run(None, DATA[0])[0][:8]) > 45


def test_16_bits_leave_room_for_larger_values_than_were_seen():
    model = after_a_conv("y = Neg(c)")
    louder = [{"x": 1.8 * feed["x"]} for feed in DATA]
    result = quantized(model)
    assert sqnr(model, result, louder, optimize=False) > sqnr(model, result, DATA, optimize=False) - 1


@pytest.mark.parametrize("rows", [9, 12])
@pytest.mark.parametrize("layer", ["c = Conv(x, w)", "d = Conv(x, w) c = Add(d, x)", "c = MatMul(x, square)"])
@pytest.mark.parametrize("activation", ["s = Sigmoid(c) y = Mul(c, s)", "y = Softplus(c)"])
def test_silu_and_softplus_are_right_on_maps_of_9_to_12_rows(rows, layer, activation):
    shape = [1, rows, 8, 16] if "MatMul" in layer else [1, 8, rows, 16]
    model = build(f"(float{shape} x) => (float{shape} y) {{ {layer} {activation} }}", w=(8, 8, 1, 1), square=(16, 16))
    data = feeds(*shape, count=4)
    assert worst_decibels(model, data[0], on_htp(quantized(model, data).model).run(None, data[0])) > 30
