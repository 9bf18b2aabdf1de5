"""Weights-only layers inside the branches of an If."""

import numpy as np
import onnxruntime as ort
import pytest

import calibrant
from tests.support import build, normal


def branching(width):
    branch = "{0} () => (float[1, N, 24] {0}_y) {{ {0}_y = MatMul(x, w) }}"
    return build(
        f"""(float[1, N, {width}] x, bool[1] later) => (float[1, N, 24] y) {{
            y = If(later) <else_branch = {branch.format("first")}, then_branch = {branch.format("second")}>
        }}""",
        w=(width, 24),
    )


@pytest.mark.parametrize("width", [64, 72])  # an odd number of blocks, and half a block
@pytest.mark.parametrize(
    "settings",
    [
        {"weights": "int4", "block_size": 16},
        {"weights": "int4", "symmetric_weights": True},
        {"weights": "int8"},
        {"weights": "uint8", "granularity": "tensor"},
    ],
)
def test_both_branches_compute_with_the_plans_codes_and_store_them_once(width, settings):
    result = calibrant.quantize(branching(width), activations="none", **settings)
    assert [kernel.kernel for kernel in result.comparison.kernels] == ["MatMulNBits"] * 2
    assert len(result.model.graph.initializer) == 3

    layer = result.plan.layers[0]
    x = np.sign(normal(1, 5, width))  # which the kernel's own rounding leaves as it is
    session = ort.InferenceSession(result.model.SerializeToString())
    for later in (False, True):
        (y,) = session.run(None, {"x": x, "later": np.array([later])})
        np.testing.assert_allclose(y, x @ layer.grid.dequantize(layer.codes).T, atol=1e-4)
