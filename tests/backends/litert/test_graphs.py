"""Every kind of operator, alone and in random graphs, on the real interpreter."""

import warnings

import numpy as np
import pytest

import calibrant
from calibrant.backends.litert.backend import LITERT
from calibrant.graph.gradients.backward import backward
from calibrant.graph.planning.needs import Needs
from tests.backends.litert.building import KERNELS, RELU, Net, codes, operators, run, worst_sqnr
from tests.backends.litert.graphs import FLOAT_STEPS, INTEGER_STEPS, random_graph
from tests.support import normal

# From LiteRT's quantization specification.
ONE_GRID = {"AVERAGE_POOL_2D", "BATCH_TO_SPACE_ND", "CONCATENATION", "GATHER", "MAX_POOL_2D", "MAXIMUM", "MINIMUM"}
ONE_GRID |= {"PAD", "PADV2", "RESHAPE", "RESIZE_BILINEAR", "SLICE", "SPACE_TO_BATCH_ND", "SPACE_TO_DEPTH", "TRANSPOSE"}
FIXED = {
    "L2_NORMALIZATION": (1 / 128, 0),
    "LOG_SOFTMAX": (16 / 256, 127),
    "LOGISTIC": (1 / 256, -128),
    "SOFTMAX": (1 / 256, -128),
    "TANH": (1 / 128, 0),
}
WEIGHT_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0}


def assert_follows_the_specification(content):
    for operator in operators(content):
        output = operator.outputs[0]
        if output.type != "int8":
            continue
        if operator.code in ONE_GRID:
            tensors = [tensor for tensor in (*operator.inputs, output) if tensor.type == "int8"]
            assert len({(tensor.scale.item(), tensor.zero_point.item()) for tensor in tensors}) == 1, operator.code
        if operator.code in FIXED:
            assert (output.scale.item(), output.zero_point.item()) == FIXED[operator.code]
        if operator.code in WEIGHT_AXES:
            given, weight, *bias = operator.inputs
            assert (weight.type, weight.values.min() >= -127, weight.zero_point.any()) == ("int8", True, False)
            assert weight.scale.size == weight.values.shape[WEIGHT_AXES[operator.code]]
            assert weight.scale.size == 1 or weight.axis == WEIGHT_AXES[operator.code]
            for tensor in bias:
                assert tensor.type == "int32"
                np.testing.assert_allclose(tensor.scale, given.scale * weight.scale, rtol=1e-6)


def side_by_side(steps):
    """Each step reads one convolution's output, and gives an output of the model."""
    net = Net()
    stem = net.conv(net.input(1, 6, 6, 3), 4)
    return net.gives(*(step(net, stem) for step in steps.values()))


@pytest.fixture(scope="module")
def every_step(tmp_path_factory):
    net = side_by_side(INTEGER_STEPS)
    return net.save(tmp_path_factory.mktemp("steps")), net.feeds(3)


def inaccurate_steps(path, content, feeds, least_db, kernels):
    pairs = zip(INTEGER_STEPS, run(path.read_bytes(), feeds), run(content, feeds, kernels), strict=True)
    return [name for name, want, got in pairs if np.sum((want - got) ** 2) > np.sum(want**2) / 10 ** (least_db / 10)]


def test_every_integer_operator_runs_in_int8(every_step):
    path, feeds = every_step
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        content = calibrant.quantize(path, feeds, input_type="int8", output_type="int8", verify=False).model
    assert not [warning for warning in caught if "litert needs" in str(warning.message)]
    assert_follows_the_specification(content)
    assert "float32" not in {tensor.type for op in operators(content) for tensor in (*op.inputs, *op.outputs)}
    for kernels in (KERNELS.AUTO, KERNELS.BUILTIN_REF):
        assert not inaccurate_steps(path, content, feeds, 22, kernels)


@pytest.mark.parametrize("has_kernel", [True, False])
def test_int16_is_used_wherever_there_is_a_kernel(has_kernel, tmp_path):
    lacking = {"depth to space", "elu", "hard swish", "log softmax", "normalization", "prelu"}
    lacking |= {"space to depth", "squared difference"}
    lacking |= {"bilinear", "gather", "gather nd", "largest", "mirror", "smallest", "space to batch"}  # on TFLite Micro
    net = side_by_side({name: step for name, step in INTEGER_STEPS.items() if (name not in lacking) == has_kernel})
    path = net.save(tmp_path)
    settings = {"activations": "int16", "output_type": "int16", "method": "minmax"}
    content = calibrant.quantize(path, net.feeds(2), **settings, verify=False).model
    assert worst_sqnr(path, content, net.feeds(2)) > 32
    assert ("DEQUANTIZE" not in codes(content)) == has_kernel


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs(seed, tmp_path):
    net = random_graph(seed)
    path = net.save(tmp_path)
    feeds = net.feeds(4)
    settings = [
        {},
        {"mixed_precision": False},
        {"activations": "int16"},
        {"activations": "dynamic"},
        {"granularity": "tensor"},
    ][seed % 5]
    result = calibrant.quantize(path, feeds, recipe=calibrant.Recipe(**settings), verify=False)
    if "granularity" not in settings:
        assert_follows_the_specification(result.model)
    for kernels in (KERNELS.AUTO, KERNELS.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        assert worst_sqnr(path, result.model, feeds, kernels) > 18


def test_operators_without_an_integer_kernel_stay_float_with_a_reason(tmp_path):
    net = Net()
    inner = net.op("TANH", FLOAT_STEPS["sine"](net, net.conv(net.input(1, 6, 6, 3), 4)))
    net.gives(net.conv(net.pool("MAX_POOL_2D", net.conv(inner, 4)), 4))
    result = calibrant.quantize(net.save(tmp_path), net.feeds(), recipe=calibrant.Recipe(mixed_precision=False))
    expected = "QUANTIZE CONV_2D DEQUANTIZE SIN TANH QUANTIZE CONV_2D MAX_POOL_2D CONV_2D DEQUANTIZE"
    assert codes(result.model) == expected.split()
    assert any("no integer kernel for SIN" in layer.reason for layer in result.plan.layers)
    assert any("not full-integer" in warning and "1 SIN" in warning for warning in result.comparison.warnings)


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_a_sum_that_was_always_zero_and_an_argmax_still_run(activations, tmp_path):
    net = Net()
    x = net.input(1, 6, 6, 3)
    dead = net.add(net.conv(x, 4), np.float32(-90), act=RELU)
    y = net.add(net.conv(dead, 3), x)
    net.gives(y, net.op("ARG_MAX", y, np.int32(3), table="ArgMax", outputType=2, dtype="int32"))
    path = net.save(tmp_path)
    result = calibrant.quantize(path, net.feeds(), eval_data=net.feeds(), activations=activations)
    assert result.comparison.outputs[0].sqnr_db > 30
    assert result.comparison.outputs[1].top1_agreement > 0.9


def test_gradients_match_the_interpreters_differences(tmp_path):
    smooth = ["attention", "depthwise", "difference", "flattening dense", "gate", "grouped conv", "average pool"]
    smooth += ["pack", "padded conv", "slice", "split", "squared difference", "strided conv", "strided slice"]
    smooth += ["transpose", "transposed conv", "sum", "max pool", "product with a matrix"]
    net = side_by_side({name: INTEGER_STEPS[name] for name in smooth} | {"root": FLOAT_STEPS["root"]})
    path = net.save(tmp_path)
    model = LITERT.prepare(LITERT.load(path), None, None)
    x = normal(1, 6, 6, 3)
    nudge = normal(1, 6, 6, 3, seed=1, scale=1e-3)
    with model.observer(Needs(frozenset())) as observer:
        values = observer.trace({"x": x}, "a sample")
    above, below = (run(path.read_bytes(), [(x + sign * nudge,)]) for sign in (1, -1))
    for step, name, high, low in zip([*smooth, "root"], model.network.outputs, above, below, strict=True):
        change = (high - low) / 2
        seed = change.reshape(values[name].shape).astype(np.float32)
        gradients = backward(model.network, values, {name: seed}, np.random.default_rng(0))
        (at_the_input,) = [found.values for found in gradients if found.tensor == "x" and found.consumer is None]
        assert np.sum(at_the_input * nudge) == pytest.approx(change @ change, rel=0.05), step
