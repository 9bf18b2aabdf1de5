"""Each gradient rule, against what a small step does to the output on ONNX Runtime."""

import numpy as np
import pytest

from calibrant.backends.onnx.describe import describe
from calibrant.backends.onnx.load import load
from calibrant.graph.gradients.backward import backward
from tests.support import build, normal, session

X = normal(2, 4, 6, 6)
CONSTANTS = {
    "w": normal(6, 4, 3, 3),
    "depthwise": normal(4, 1, 3, 2),
    "grouped": normal(6, 2, 3, 3),
    "up": normal(4, 3, 3, 3),
    "matrix": normal(6, 5),
    "wide": normal(5, 144),
    "vector": normal(6),
    "channels": normal(4) ** 2 + 0.5,
    "slopes": normal(4, 1, 1),
    "three": np.float32(3),
    "low": np.float32(-0.5),
    "high": np.float32(0.7),
    "scales": np.float32([1, 1, 2, 2]),
    "pads": np.array([0, 0, 1, 2, 0, 0, 2, 1]),
    "picks": np.array([[0, -1], [2, 2]]),
    "axis": np.array([2]),
    "start": np.array([-2]),
    "stop": np.array([-100]),
    "back": np.array([-2]),
    "bigger": np.array([3, 2, 4, 6, 6]),
}
SMOOTH = "Abs Cos Elu Erf Exp HardSigmoid HardSwish LeakyRelu Neg Relu Sigmoid Sin Softplus Softsign Tanh Identity"
CASES = [
    *(f"y = {op}(x)" for op in SMOOTH.split()),
    *(f"p = Exp(x) y = {op}(p)" for op in ("Log", "Reciprocal", "Sqrt")),
    *(f"m = ReduceMean(x, axis) e = Exp(m) y = {op}(x, e)" for op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum")),
    *(f"y = Reduce{op} <keepdims = 0> (x, axis)" for op in ("L2", "Max", "Mean", "Min", "Sum", "SumSquare")),
    "y = Pow(x, three)",
    "y = Clip(x, low, high)",
    "y = PRelu(x, slopes)",
    "c = Greater(x, low) n = Sin(x) y = Where(c, x, n)",
    "y = Conv <pads = [1, 0, 2, 1], strides = [2, 1]> (x, w)",
    'y = Conv <auto_pad = "SAME_LOWER", strides = [2, 2]> (x, w)',
    'y = Conv <group = 4, auto_pad = "SAME_UPPER"> (x, depthwise)',
    "y = Conv <group = 2, dilations = [2, 1]> (x, grouped)",
    "y = ConvTranspose <strides = [2, 2], pads = [1, 0, 1, 0], group = 2> (x, up)",
    "y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (x)",
    "y = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (x)",
    "y = GlobalAveragePool(x)",
    "y = GlobalMaxPool(x)",
    "y = MatMul(x, matrix)",
    "y = MatMul(x, vector)",
    "y = MatMul(vector, x)",
    "t = Transpose <perm = [0, 1, 3, 2]> (x) y = MatMul(x, t)",
    "f = Flatten(x) y = Gemm <transB = 1, alpha = 0.5> (f, wide)",
    "f = Flatten(x) y = Gemm <transA = 1> (f, f)",
    "y = Softmax <axis = 1> (x)",
    "y = LogSoftmax(x)",
    "y = LayerNormalization(x, vector)",
    "y = InstanceNormalization(x, channels, channels)",
    "y = BatchNormalization(x, channels, channels, channels, channels)",
    "y = Transpose <perm = [2, 0, 3, 1]> (x)",
    "n = Exp(x) y = Concat <axis = -1> (n, x)",
    "a, y, b = Split <axis = 2, num_outputs = 3> (x)",
    "y = Slice(x, start, stop, axis, back)",
    "y = Gather <axis = 1> (x, picks)",
    "y = Pad(x, pads)",
    "y = Expand(x, bigger)",
    'y = Resize <mode = "nearest"> (x, , scales)',
    "y = DepthToSpace <blocksize = 2> (x)",
    'y = DepthToSpace <blocksize = 2, mode = "CRD"> (x)',
]


def gradient_at_input(nodes):
    """The model as a function, the seed at its output, and the gradient that reaches x."""
    used = {name: values for name, values in CONSTANTS.items() if name in nodes}
    model = build(f"(float[2, 4, 6, 6] x) => (y) {{ {nodes} }}", opset=20, ir_version=9, **used)
    network = describe(load(model).model)
    inner = [name for node in model.graph.node for name in node.output if name != "y"]
    for name in inner:
        model.graph.output.add(name=name)
    runtime = session(model, optimize=False)
    values = dict(zip(["y", *inner], runtime.run(None, {"x": X}), strict=True)) | {"x": X}
    seed = normal(*values["y"].shape, seed=1)
    found = backward(network, values, {"y": seed}, np.random.default_rng(0))
    (gradient,) = (each.values for each in found if each.tensor == "x" and each.consumer is None)
    return lambda x: runtime.run(["y"], {"x": x})[0].astype(float), seed, gradient


@pytest.mark.parametrize("nodes", CASES)
def test_a_gradient_predicts_a_small_step(nodes):
    run, seed, gradient = gradient_at_input(nodes)
    steps = normal(8, *X.shape, seed=2, scale=3e-4)
    measured = [np.sum((run(X + step) - run(X - step)) * seed) / 2 for step in steps]
    predicted = [np.sum(gradient * step) for step in steps]
    assert np.linalg.norm(np.subtract(measured, predicted)) < 0.03 * np.linalg.norm(measured)


@pytest.mark.parametrize("nodes", ["y = Gelu(x)", "y = Mish(x)"])
def test_an_approximate_gradient_is_near_enough(nodes):
    run, seed, gradient = gradient_at_input(nodes)
    np.testing.assert_allclose(gradient / seed, (run(X + 1e-3) - run(X - 1e-3)) / 2e-3, atol=0.15)


def test_an_operator_without_a_rule_passes_a_relative_error_on():
    run, seed, gradient = gradient_at_input("y = Sinh(x)")
    assert np.sum(gradient**2) * np.mean(X**2) == pytest.approx(np.sum(seed**2) * np.mean(run(X) ** 2), rel=1e-3)
