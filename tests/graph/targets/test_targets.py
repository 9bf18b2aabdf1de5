import ml_dtypes
import numpy as np
import onnx
import onnx_ir
import pytest

import calibrant
from calibrant.backends.onnx.describe import describe
from calibrant.backends.onnx.normalize import with_types
from calibrant.graph.targets import TARGETS
from calibrant.graph.targets.check import broken_rules
from tests.support import build, cnn, correlated_rows, feeds, initializers, mlp, session, sqnr

DATA, TEST = feeds(8, 3, 12, 12), feeds(8, 3, 12, 12, seed=1)


def breaches(model, target):
    return broken_rules(describe(with_types(onnx_ir.from_proto(model))), TARGETS[target])


@pytest.mark.parametrize("target", ["tensorrt", "openvino", "qnn"])
def test_each_target_meets_its_rules(target):
    result = calibrant.quantize(cnn(8), DATA, target=target)
    onnx.checker.check_model(result.model, full_check=True)
    assert breaches(result.model, target) == []
    assert [kernel.integer for kernel in result.comparison.kernels] == [True] * 5
    assert sqnr(cnn(8), result, TEST, optimize=False) > 28


def test_fp8_is_compared_as_tensorrt_runs_it_and_the_advice_names_the_target():
    result = calibrant.quantize(cnn(8), DATA, target="tensorrt", weights="fp8", activations="fp8", verify=False)
    assert "SAMPLES --target tensorrt" in str(result)
    comparison = calibrant.compare(cnn(8), result.model, TEST)
    assert comparison.target == "tensorrt"
    assert comparison.outputs[0].sqnr_db > sqnr(cnn(8), result, TEST, optimize=False) - 10 > 10


@pytest.mark.parametrize(
    ("target", "made_with", "rule"),
    [
        ("tensorrt", {}, "zero points of 0"),
        ("tensorrt", {"activations": "dynamic"}, "static Q/DQ"),
        ("openvino", {"target": "tensorrt", "activations": "fp8"}, "uint8 or int8 activations"),
        ("qnn", {"target": "tensorrt"}, "uint16 or uint8 activations"),
    ],
)
def test_the_static_checks_can_fail(target, made_with, rule):
    assert any(
        rule in message
        for message in breaches(calibrant.quantize(cnn(8), DATA, verify=False, **made_with).model, target)
    )


def test_tensorrt_quantizes_inputs_and_the_skip_connection():
    plan = calibrant.quantize(cnn(), DATA, target="tensorrt").plan
    assert {a.tensor: a.readers for a in plan.activations}["p"] == ["c2_node", "s_node"]
    assert {a.tensor for a in plan.activations} == {"x", "p", "r2", "r3", "f"}


def test_qnn_has_fixed_grids():
    stored = initializers(calibrant.quantize(mlp(), feeds(16, 32), target="qnn", verify=False).model)
    assert (stored["t_scale"], stored["t_zero_point"], stored["t_zero_point"].dtype) == (1 / 32768, 32768, np.uint16)


def test_fp8_is_what_ml_dtypes_computes():
    model, data = build("(float[N, 32] x) => (float[N, 16] y) { y = MatMul(x, w) }", w=(32, 16)), feeds(16, 32)
    result = calibrant.quantize(
        model, data, target="tensorrt", weights="fp8", activations="fp8", method="minmax", verify=False
    )
    assert breaches(result.model, "tensorrt") == []

    def rounded(values, peak):
        return (values / (peak / 448)).astype(ml_dtypes.float8_e4m3fn).astype("f") * (peak / 448)

    weight, peak = initializers(model)["w"], np.abs([feed["x"] for feed in data]).max()
    expected = rounded(data[0]["x"], peak) @ rounded(weight, np.abs(weight).max(0))
    np.testing.assert_allclose(session(result, optimize=False).run(None, data[0])[0], expected, atol=1e-5)


@pytest.mark.parametrize("step", ["error_feedback", "clipping"])
def test_fp8_weights_gain_from_each_step_of_the_solver(step):
    model = build("(float[N, 32] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=(32, 64))
    rows = correlated_rows(1024, 32)
    data, test = ([{"x": part} for part in np.split(half, 8)] for half in np.split(rows, 2))

    def quality(**settings):
        recipe = calibrant.Recipe(**{"error_feedback": False, "clipping": False} | settings)
        options = {"target": "tensorrt", "weights": "fp8", "activations": "none", "verify": False}
        return sqnr(model, calibrant.quantize(model, data, recipe=recipe, **options), test, optimize=False)

    assert quality(**{step: True}) > quality() + 0.5


def test_fp8_with_auto_on_convolutions():
    result = calibrant.quantize(cnn(), DATA, target="tensorrt", weights="fp8")
    onnx.checker.check_model(result.model, full_check=True)
    assert sqnr(cnn(), result, TEST, optimize=False) > 20
