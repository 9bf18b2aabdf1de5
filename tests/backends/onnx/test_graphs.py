"""Models as exporters leave them."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import calibrant
from tests.backends.onnx.random_graphs import random_graphs
from tests.support import build, feeds, normal, sqnr


def check(model, *shape, quantized, least=25, data=None, **options):
    data, test = (data, data[::-1]) if data else (feeds(*shape, count=24), feeds(*shape, seed=1))
    result = calibrant.quantize(model, data, **options)
    onnx.checker.check_model(result.model, full_check=True)
    for side in ("input", "output"):
        interfaces = [
            [(v.name, v.type.tensor_type.elem_type) for v in getattr(m.graph, side)] for m in (model, result.model)
        ]
        assert interfaces[0] == interfaces[1]
    assert sum(layer.grid is not None for layer in result.plan.layers) == quantized
    assert sqnr(model, result, test) > least
    return result


@pytest.mark.parametrize("activations", ["auto", "none", "dynamic"])
@pytest.mark.parametrize("bias", [None, (), (1,), (6,), (1, 6), (8, 1), (8, 6)], ids=str)
@pytest.mark.parametrize(("a", "b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_gemm(a, b, bias, activations):
    shape, weights = (
        (20, 8) if a else (8, 20),
        {"w": (6, 20) if b else (20, 6)} | ({} if bias is None else {"c": normal(*bias)}),
    )
    node = f"Gemm <transA = {a}, transB = {b}, alpha = -0.5, beta = 2.0> (x, {', '.join(weights)})"
    model = build(f"(float{list(shape)} x) => (float[8, 6] y) {{ y = {node} }}", **weights)
    assert check(model, *shape, quantized=1, activations=activations).comparison.kernels[0].integer


@pytest.mark.parametrize(
    ("node", "shape", "weight"),
    [
        ("Conv <strides = [2], dilations = [2], pads = [3, 0]> (x, w, b)", (4, 4, 20), (6, 4, 3)),
        ('Conv <auto_pad = "SAME_LOWER", strides = [2, 1], group = 2> (x, w, b)', (4, 4, 7, 7), (6, 2, 2, 3)),
        ('Conv <auto_pad = "VALID", group = 3> (x, w, b)', (4, 3, 7, 7), (6, 1, 3, 3)),
        ("Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w, b)", (4, 4, 6, 6), (6, 4, 1, 1)),
        ("Conv (x, w, b)", (2, 2, 5, 5, 5), (6, 2, 2, 3, 1)),
        ("ConvTranspose <strides = [2, 2], group = 2, output_padding = [1, 1]> (x, w, b)", (2, 4, 5, 5), (4, 3, 3, 3)),
        ("MatMul(x, w)", (20,), (20, 6)),
        ("MatMul(x, w)", (3, 2, 5, 20), (20,)),
        ("MatMul(x, w)", (3, 2, 5, 20), (2, 20, 6)),
        ("MatMul(w, x)", (3, 20, 5), (6, 20)),
        ("MatMul(w, x)", (3, 20, 5), (20,)),
        ("Gemm <transA = 1, alpha = 3.0> (w, x, b)", (20, 6), (20, 5)),
    ],
)
@pytest.mark.parametrize(
    "options", [{}, {"activations": "none"}, {"activations": "dynamic"}, {"target": "tensorrt"}], ids=str
)
def test_ranks_and_attributes(node, shape, weight, options):
    model = build(
        f"(float{list(shape)} x) => (float[] y) {{ y = {node} }}", w=weight, **({"b": (6,)} if "b)" in node else {})
    )
    check(onnx.shape_inference.infer_shapes(model), *shape, quantized=1, **options)


@pytest.mark.parametrize(
    "weight",
    [
        "w = Transpose(square)",
        "i = Identity(square) w = Identity(i)",
        "w = Cast <to = 1> (half)",
        "w = Reshape(flat, sizes)",
        "n = ReduceL2 <axes = [0]> (square) w = Div(square, n)",
        "w, other = Split <axis = 1> (wide)",
        "s = Shape(square) o = ConstantOfShape <value = float[1] {0.1}> (s) w = Add(square, o)",
    ],
)
def test_weights_that_are_computed_from_constants(weight):
    stored = {
        "square": (16, 16),
        "half": normal(16, 16).astype("f2"),
        "flat": (256,),
        "sizes": np.array([16, -1]),
        "wide": (16, 32),
    }
    model = build(f"(float[N, 16] x) => (float[N, 16] y) {{ {weight} y = MatMul(x, w) }}", **stored)
    check(model, 8, 16, quantized=1)


@pytest.mark.parametrize("activations", ["auto", "uint8", "dynamic", "none"])
@pytest.mark.parametrize("shape", ["N, 32", "N, 4, 32", "32, 4, 32"])
@pytest.mark.parametrize("layer", ["m = MatMul(x, w) a = Add(m, b)", "a = MatMul(x, w)"])
@pytest.mark.parametrize(
    "after", ["r = Relu(a) y = Neg(r)", "r = Tanh(a) y = Neg(r)", "r = Relu(a) y = MatMul(r, v)", "y = Add(a, x)"]
)
def test_what_follows_a_product_does_not_keep_it_from_fusing(shape, layer, after, activations):
    model = build(f"(float[{shape}] x) => (float[{shape}] y) {{ {layer} {after} }}", w=(32, 32), b=(32,), v=(32, 32))
    result = calibrant.quantize(model, feeds(32, *map(int, shape.split(",")[1:]), count=4), activations=activations)
    assert [kernel.kernel for kernel in result.comparison.kernels if not kernel.integer] == []


def test_one_weight_on_two_axes_and_as_an_output():
    text = """(float[N, 40] x) => (float[N, 40] y, float[40, 40] z) {
        a = MatMul(x, w) b = Gemm <transB = 1> (a, w) y = MatMul(b, w) z = Identity(w) }"""
    check(build(text, w=(40, 40)), 16, 40, quantized=3)


def test_a_sparse_weight():
    model = build("(float[N, 16] x) => (float[N, 8] y) { y = MatMul(x, w) }")
    parts = onnx.numpy_helper.from_array(normal(43), "w"), onnx.numpy_helper.from_array(np.arange(0, 128, 3))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [16, 8]))
    check(model, 8, 16, quantized=1)


def test_scan():
    model = build(
        """(float[5, 8, 16] x) => (float[8, 16] last, float[8, 5, 16] all) {
            last, all = Scan <num_scan_inputs = 1, scan_output_axes = [1],
            body = step (float[8, 16] h, float[8, 16] row) => (float[8, 16] next, float[8, 16] shown) {
                sum = Add(h, row) m = MatMul(sum, w) next = Tanh(m) shown = Identity(next) }> (start, x) }""",
        w=(16, 16),
        start=np.zeros((8, 16), "f"),
    )
    check(model, 5, 8, 16, quantized=1)
    assert calibrant.calibrate(model, feeds(5, 8, 16))["sum"].count == 12 * 5 * 8 * 16


BRANCHING = """(float[8, 16] x, bool flag) => (float[8, 16] y) {
    y = Loop <body = turn (int64 i, bool go, float[8, 16] h) => (bool on, float[8, 16] next) {
        on = Identity(go)
        next = If <
            then_branch = yes () => (float[8, 16] out) { t = Tanh(h) out = MatMul(t, w) },
            else_branch = no () => (float[8, 16] out) { t = Add(h, h) out = MatMul(t, v) }> (flag)
    }> (turns, "", x) }"""


@pytest.mark.parametrize(("flags", "quantized"), [((True, False), 2), ((True,), 1)])
def test_a_branch_inside_a_loop(flags, quantized):
    model = build(BRANCHING, w=(16, 16), v=(16, 16), turns=np.array(2))
    data = [feed | {"flag": np.array(flag)} for feed in feeds(8, 16) for flag in flags]
    result = check(model, data=data, quantized=quantized)
    assert [layer.reason for layer in result.plan.layers if not layer.grid] == ["its input was never observed"] * (
        2 - quantized
    )


def test_empty_and_constant_activations():
    text = """(float[N, 16] x) => (float[M, 8] y) {
        none = Slice(x, zero, zero) a = MatMul(none, w) z = Sub(x, x) k = Exp(z) b = MatMul(k, v) c = MatMul(x, u)
        y = Concat <axis = 0> (a, b, c) }"""
    check(build(text, w=(16, 8), v=(16, 8), u=(16, 8), zero=np.array([0])), 8, 16, quantized=2)


def test_float64_and_infinite_weights_stay_float_with_a_reason():
    text = """(float[N, 16] x) => (float[N, 16] y) {
        d = Cast <to = 11> (x) m = MatMul(d, wide) f = Cast <to = 1> (m)
        g = Gemm(f, w, b) p = Softmax(g) y = MatMul(p, v) }"""
    model = build(
        text,
        wide=normal(16, 16, scale=0.3).astype(float),
        w=(16, 16),
        b=np.r_[-np.inf, [0] * 15].astype("f"),
        v=(16, 16),
    )
    reasons = [kernel.reason for kernel in check(model, 8, 16, quantized=1).comparison.kernels]
    assert ["not float32" in reasons[0], "infinity" in reasons[1], reasons[2]] == [True, True, ""]


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 12, 13, 18, 21, 23])
def test_opsets(opset):
    text = "(float[N, 3, 6, 6] x) => (float[N, 4, 4, 4] y) { c = Conv(x, w, b) d = Dropout(c) y = Softmax(d) }"
    result = check(build(text, opset, 10, w=(4, 3, 3, 3), b=(4,)), 4, 3, 6, 6, quantized=1)
    assert result.model.opset_import[0].version == max(opset, 13)


def test_quantizing_twice_changes_nothing():
    text = "(float[N, 3, 6, 6] x) => (float[N, 4, 4, 4] y) { y = Conv(x, w, b) }"
    once = calibrant.quantize(build(text, w=(4, 3, 3, 3), b=(4,)), feeds(4, 3, 6, 6)).model
    check(once, 4, 3, 6, 6, quantized=0, least=200)


SETTINGS = [
    {},
    {},
    {},
    {"method": "minmax"},
    {"activations": "dynamic"},
    {"activations": "none"},
    *({"target": t} for t in ("tensorrt", "openvino", "qnn")),
]


@settings(max_examples=150)
@given(random_graphs(), st.sampled_from(SETTINGS))
def test_random_graphs(model, options):
    data, test = (feeds(4, 8, 8, 8, count=6, seed=seed, name="t0") for seed in (0, 1))
    result = calibrant.quantize(model, data, verify=False, **options)
    onnx.checker.check_model(result.model, full_check=True)
    if options.get("target") != "qnn":  # which fixes the batch size
        assert result.model.graph.input == model.graph.input
    assert [v.name for v in result.model.graph.output] == [v.name for v in model.graph.output]
    assert sqnr(model, result, test, optimize="target" not in options) > 18


@pytest.mark.parametrize(("change", "stored"), [(0, 1), (1, 2)])
def test_a_head_that_is_a_copy_of_the_table_is_stored_once(change, stored):
    table = normal(200, 64)
    head = table.T.copy()
    head[-1, -1] += change
    text = "(int64[N, T] ids) => (float[N, T, 200] y) { e = Gather(table, ids) t = Tanh(e) y = MatMul(t, head) }"
    model = build(text, table=table, head=head)
    data = [{"ids": np.random.default_rng(seed).integers(0, 200, (4, 16))} for seed in range(12)]
    result = calibrant.quantize(model, data)
    assert sum(np.prod(tensor.dims) == table.size for tensor in result.model.graph.initializer) == stored
    assert sqnr(model, result, data) > 33
