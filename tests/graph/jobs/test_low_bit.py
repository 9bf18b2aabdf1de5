import numpy as np
import onnx
import pytest

import calibrant
from calibrant import Recipe
from tests.support import (
    build,
    cnn,
    decibels,
    feeds,
    mlp,
    normal,
    optimized_operators,
    session,
    sqnr,
    token_feeds,
    transformer,
)

MIXING = normal(32, 32) * np.geomspace(0.02, 1, 32, dtype="f")[:, None]


def correlated(seed):
    return [{"x": feed["x"] @ MIXING} for feed in feeds(128, 32, seed=seed)]


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("granularity", "width"), [("block", 64), ("block", 75), ("channel", 75)])
def test_nearest_rounding_is_packed_fused_and_what_numpy_gives(tmp_path, symmetric, granularity, width):
    weight, x = normal(9, width), normal(5, width, seed=1)
    model = build(f"(float[N, {width}] x) => (float[N, 9] y) {{ y = Gemm <transB = 1> (x, w) }}", w=weight)
    result = calibrant.quantize(
        model, weights="int4", granularity=granularity, symmetric_weights=symmetric, block_size=32
    )
    onnx.checker.check_model(result.model, full_check=True)
    (codes,) = (tensor for tensor in result.model.graph.initializer if tensor.name == "w_quantized")
    assert (codes.data_type, len(codes.raw_data)) == (onnx.TensorProto.INT4, (9 * width + 1) // 2)
    assert optimized_operators(result.model, tmp_path) == {"MatMulNBits": 1}
    rounded = []
    for block in np.split(weight, range(32, width, 32) if granularity == "block" else 1, axis=1):
        low, high = np.minimum(block.min(1, keepdims=True), 0), np.maximum(block.max(1, keepdims=True), 0)
        step = np.maximum(-low, high) / 7 if symmetric else (high - low) / 15
        zero = 8 if symmetric else np.rint(-low / step)
        rounded.append((np.clip(np.rint(block / step) + zero, 0, 15) - zero) * step)
    exact = session(result, qdq_matmulnbits_accuracy_level="1").run(None, {"x": x})[0]
    assert decibels(x @ np.hstack(rounded).T, exact) > 100


@pytest.mark.parametrize("weights", ["int4", "int8"])
@pytest.mark.parametrize("rows", ["N", "N, T", "2, 3"])
@pytest.mark.parametrize("after", ["Mul(s, s)", "Relu(s)", "Tanh(s)"])
def test_a_bias_does_not_keep_weights_from_their_kernel(tmp_path, weights, rows, after):
    text = f"""(float[{rows}, 64] x) => (float[{rows}, 8] y) {{
        m = MatMul(x, w) s = Add(m, b) r = {after} n = MatMul(r, v) y = Add(n, c) }}"""
    model = build(text, w=(64, 64), b=(64,), v=(64, 8), c=(8,))
    result = calibrant.quantize(model, weights=weights, activations="none")
    kernels = optimized_operators(result.model, tmp_path)
    assert kernels["MatMulNBits"] == 2
    assert after != "Mul(s, s)" or not kernels.keys() & {"Add", "Sum"}
    assert sqnr(model, result, feeds(*(2, 3)[: 1 + rows.count(",")], 64)) > 15


def test_tied_and_shared_weights_fuse_too(tmp_path):
    tied = calibrant.quantize(transformer(), token_feeds(), weights="int4")
    assert optimized_operators(tied.model, tmp_path)["MatMulNBits"] == 6
    twice = build("(float[N, 64] x) => (float[N, 64] y) { a = MatMul(x, w) y = MatMul(a, w) }", w=(64, 64))
    assert optimized_operators(calibrant.quantize(twice, feeds(16, 64), weights="int4").model, tmp_path) == {
        "MatMulNBits": 2
    }


def test_without_data_a_tied_head_keeps_8_bits_unless_a_rule_names_it():
    default = calibrant.quantize(transformer(), weights="int4", verify=False).model
    recipe = Recipe(weights="int4").rule("logits_node", weights="int4")
    ruled = calibrant.quantize(transformer(), recipe=recipe, verify=False).model
    assert sqnr(transformer(), default, token_feeds()) > sqnr(transformer(), ruled, token_feeds())
    assert default.ByteSize() < ruled.ByteSize()


def test_data_beats_nearest_rounding_at_the_same_size():
    nearest, tuned = (calibrant.quantize(mlp(), data, weights="int4", block_size=16) for data in (None, correlated(0)))
    assert sqnr(mlp(), tuned, correlated(1)) > sqnr(mlp(), nearest, correlated(1)) + 3
    assert [layer.grid.scheme for layer in tuned.plan.layers] == [layer.grid.scheme for layer in nearest.plan.layers]
    assert calibrant.quantize(mlp(), plan=tuned.plan).model == tuned.model


def test_awq_folds_into_the_normalization_before_it():
    on, off = (
        calibrant.quantize(transformer(), token_feeds(), weights="int4", recipe=Recipe(smoothing=x))
        for x in (True, False)
    )
    assert ["n"] in [rescaling.tensors for rescaling in on.plan.rescalings]
    assert sqnr(transformer(), on, token_feeds(seed=1)) > sqnr(transformer(), off, token_feeds(seed=1))


def test_a_budget_keeps_sensitive_matrices_at_8_bits():
    plain = calibrant.quantize(mlp(), correlated(0), weights="int4")
    mixed = calibrant.quantize(mlp(), correlated(0), weights="int4", min_sqnr=plain.comparison.sqnr_db + 1)
    assert {layer.grid.scheme.dtype for layer in mixed.plan.layers} == {"int4", "int8"}


def test_convolutions_and_statistics_files_work_too():
    data = feeds(8, 3, 12, 12)
    for given in ({"data": data}, {"stats": calibrant.calibrate(cnn(), data)}):
        assert sqnr(cnn(), calibrant.quantize(cnn(), weights="int4", **given), data) > 15
