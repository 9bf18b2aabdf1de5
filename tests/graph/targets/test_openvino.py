import numpy as np
import onnx
import pytest

import calibrant
from calibrant.core.network.adaptation import Adaptation
from tests.graph.targets.running import on_openvino, simulated_decibels, worst_decibels
from tests.support import build, feeds, normal, session, token_feeds, transformer


def quantized(model, data, **options):
    return calibrant.quantize(model, data, target="openvino", verify=False, workers=1, **options)


def steps(model):
    """The kind of each step that OpenVINO runs, and the type of its first input."""
    found = on_openvino(model).get_runtime_model().get_ordered_ops()
    kinds = [(step.get_rt_info()["layerType"].astype(str), step) for step in found if step.inputs()]
    return [(kind, step.input(0).get_element_type().get_type_name()) for kind, step in kinds]


@pytest.mark.parametrize("activations", ["auto", "int8"])
@pytest.mark.parametrize(
    ("kind", "rank", "inputs", "weight", "groups"),
    [
        ("Conv", 2, 3, (8, 3), 1),
        ("Conv", 1, 5, (8, 5), 1),
        ("Conv", 3, 1, (8, 1), 1),
        ("Conv", 2, 6, (8, 3), 2),
        ("Conv", 2, 8, (16, 1), 8),
        ("Conv", 3, 8, (8, 1), 8),
        ("ConvTranspose", 2, 8, (8, 8), 1),
        ("ConvTranspose", 2, 8, (8, 4), 2),
    ],
)
def test_convolutions_compute_as_simulated(kind, rank, inputs, weight, groups, activations):
    """Large weights of one sign and bright inputs overflow a sum of 16 bits, unless the right pairs were limited."""
    shape = [1, inputs] + [5] * rank
    text = f"(float{shape} x) => (float[] y) {{ y = {kind} <group = {groups}> (x, w) }}"
    model = onnx.shape_inference.infer_shapes(build(text, w=1 + normal(*weight, *[3] * rank, scale=0.3)))
    feed = {"x": 1 - 2 * np.random.default_rng(0).random(shape, "f") ** 6}
    result = quantized(model, [feed], activations=activations, method="minmax")
    real = worst_decibels(model, feed, on_openvino(result.model)(feed))
    assert real == pytest.approx(simulated_decibels(model, result.model, feed), abs=1)
    (operand,) = [operand for step, operand in steps(result.model) if step.endswith("onvolution")]
    assert (operand != "f32") == (result.plan.layers[0].mode == "static")


def test_a_grouped_3d_conv_with_int8_activations_is_warned_of():
    text = "(float[1, 8, 4, 4, 4] x) => (float[1, 8, 2, 2, 2] y) { y = Conv <group = 2> (x, w) }"
    with pytest.warns(calibrant.CalibrantWarning, match="uint8 activations for a Conv.*y_node"):
        quantized(build(text, w=(8, 4, 3, 3, 3)), feeds(1, 8, 4, 4, 4, count=2), activations="int8")


@pytest.mark.parametrize(("width", "scheme"), [(128, "blocks of 64"), (96, "blocks of 32"), (40, "per channel")])
def test_int4_has_whole_blocks(width, scheme):
    model = build(f"(float[8, {width}] x) => (float[8, 24] y) {{ y = MatMul(x, w) }}", w=(width, 24))
    data = feeds(8, width)
    result = quantized(model, data, weights="int4")
    assert str(result.plan.layers[0].grid.scheme) == f"int4 affine {scheme}"
    assert worst_decibels(model, data[0], on_openvino(result.model)(data[0])) > 17


@pytest.fixture(scope="module")
def pyramid():
    """Its channels differ in size, so that those of the Concat get gains."""
    text = """(float[N, 8, 8, 8] x) => (float[N, 8, 8, 8] y) {
        a = Conv(x, w1) ra = Relu(a) p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (ra)
        b = Conv(p, w2) up = Resize(b, "", twice) c = Conv(x, w3)
        joined = Concat <axis = 1> (up, c) y = Conv(joined, w4) }"""
    sizes = np.geomspace(0.01, 1, 8, dtype="f").reshape(8, 1, 1, 1)
    weights = {"w1": (8, 8, 1, 1), "w2": normal(8, 8, 1, 1) * sizes, "w3": (8, 8, 1, 1)}
    undone = normal(8, 16, 1, 1) / np.r_[sizes, np.ones_like(sizes)].reshape(1, 16, 1, 1)
    model = build(text, **weights, w4=undone, twice=np.array([1, 1, 2, 2], "f"))
    return model, quantized(model, feeds(4, 8, 8, 8), activations="uint8")


def test_early_quantizers_change_no_bit(pyramid):
    model, result = pyramid
    assert next(entry for entry in result.plan.activations if entry.tensor == "joined").transform
    plain = calibrant.Plan(**vars(result.plan) | {"adaptation": Adaptation()})
    late = calibrant.quantize(model, plan=plain, verify=False).model
    assert late != result.model
    feed = feeds(4, 8, 8, 8, seed=1)[0]
    np.testing.assert_array_equal(*(session(each, optimize=False).run(None, feed) for each in (late, result.model)))


def test_pools_and_concats_run_on_integers(pyramid):
    found = steps(pyramid[1].model)
    assert {("Pooling", "u8"), ("Interpolate", "u8"), ("Concatenation", "u8")} <= set(found)
    assert ("FakeQuantize", "u8") not in found


def test_a_detectors_blocks_leave_no_pass_between_their_convolutions():
    def silu(name, given):
        return f"{name}c = Conv({given}, {name}w, bias) {name}g = Sigmoid({name}c) {name} = Mul({name}c, {name}g)"

    nodes = [
        silu("a", "x"),
        silu("d", "a"),
        silu("b", "d"),
        "sum = Add(a, b)",
        silu("c", "sum"),
        "mean = GlobalAveragePool(c)",
    ]
    text = f"(float[1, 16, 8, 8] x) => (float[1, 16, 1, 1] y) {{ {' '.join(nodes)} y = Conv(mean, yw) }}"
    model = build(text, bias=(16,), **{f"{name}w": (16, 16, 1, 1) for name in "abcdy"})
    found = steps(quantized(model, feeds(1, 16, 8, 8), method="minmax").model)
    inner = [step for step in found if step[0] not in ("Output", "Reorder", "Reshape")][1:]  # after the input's Q
    assert inner == [("Convolution", "u8")] * 4 + [("Reduce", "u8"), ("Convolution", "u8")]


def test_a_transformer_runs_as_simulated():
    data = token_feeds()
    model = quantized(transformer(), data).model
    real = worst_decibels(transformer(), data[0], on_openvino(model)(data[0]))
    assert real == pytest.approx(simulated_decibels(transformer(), model, data[0]), abs=1)
