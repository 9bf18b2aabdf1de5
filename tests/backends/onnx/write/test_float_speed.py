"""What stays in float is written in the forms that ONNX Runtime runs fastest."""

import calibrant
from tests.support import build, feeds, normal, optimized_operators, sqnr


def test_a_residual_add_is_not_joined_with_its_normalization(tmp_path):
    text = """(float[N, 8, 32] x) => (float[N, 8, 32] y) {
        m = MatMul(x, w) s = Add(m, x) y = LayerNormalization(s, gain, offset) }"""
    model, data = build(text, opset=17, w=(32, 32), gain=(32,), offset=(32,)), feeds(4, 8, 32)
    assert optimized_operators(model, tmp_path)["SkipLayerNormalization"] == 1
    result = calibrant.quantize(model, data, verify=False)
    assert optimized_operators(result.model, tmp_path)["SkipLayerNormalization"] == 0
    assert sqnr(model, result, data) > 30


def test_a_layer_that_auto_gives_a_float_input_runs_on_the_float_kernel(tmp_path):
    offsets, weight = normal(64, scale=30), normal(64, 32)
    text = "(float[N, 64] x) => (float[N, 32] y) { m = MatMul(x, w) y = Add(m, b) }"
    model = build(text, w=weight, b=-offsets @ weight)
    result = calibrant.quantize(model, [feed["x"] + offsets for feed in feeds(128, 64)], verify=False)
    assert [layer.mode for layer in result.plan.layers] == ["weights"]
    assert set(optimized_operators(result.model, tmp_path)) == {"Gemm"}
