"""Random convolutional graphs with uneven channels: wherever gains are put in, they must come out again."""

import numpy as np
import onnx
from hypothesis import given
from hypothesis import strategies as st

import calibrant
from tests.support import build, feeds, normal, sqnr

STEPS = {
    "conv": "{out} = Conv <pads = [1, 1, 1, 1]> ({a}, {out}w, {out}b)",
    "bare": "{out} = Conv <pads = [1, 1, 1, 1]> ({a}, {out}w)",
    "depthwise": "{out} = Conv <pads = [1, 1, 1, 1], group = 8> ({a}, {out}w, {out}b)",
    "grouped": "{out} = Conv <pads = [1, 1, 1, 1], group = 2> ({a}, {out}w)",
    "transposed": "{out} = ConvTranspose <pads = [1, 1, 1, 1]> ({a}, {out}w)",
    "linear": "{out} = MatMul({a}, {out}m)",
    "relu": "{out} = Relu({a})",
    "clip": "{out} = Clip({a}, zero, six)",
    "swish": "{out} = HardSwish({a})",
    "gate": "{out}s = Sigmoid({b}) {out} = Mul({a}, {out}s)",
    "add": "{out} = Add({a}, {b})",
    "pool": "{out} = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> ({a})",
    "turn": "{out} = Transpose <perm = [0, 3, 2, 1]> ({a})",
    "branch": """{out} = If(yes) <then_branch = t () => (float[N, 8, 8, 8] {out}t) {{ {out}t = Softsign({a}) }},
        else_branch = e () => (float[N, 8, 8, 8] {out}e) {{ {out}e = Softsign({b}) }}>""",
}
SIZES = np.geomspace(0.03, 1.5, 8, dtype="f")


@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(1, 3), st.booleans()), min_size=1, max_size=6))
def test_the_result_stays_close_to_float(steps):
    names, lines, outputs = ["x"], [], []
    weights = {"zero": np.float32(0), "six": np.float32(6), "yes": np.array(True)}
    for index, (kind, back, returned) in enumerate([("conv", 1, False), *steps]):
        out, inputs = f"t{index}", {"depthwise": 1, "grouped": 4}.get(kind, 8)
        lines.append(STEPS[kind].format(out=out, a=names[-1], b=names[max(len(names) - back, 0)]))
        weights[f"{out}w"] = normal(8, inputs, 3, 3, seed=index) * SIZES[:, None, None, None] / (3 * inputs**0.5)
        weights |= {f"{out}b": SIZES, f"{out}m": (8, 8)}
        names.append(out)
        outputs += [f"float[N, 8, 8, 8] {out}"] * (returned or index == len(steps))
    model = build(f"(float[N, 8, 8, 8] x) => ({', '.join(outputs)}) {{ {' '.join(lines)} }}", **weights)
    result = calibrant.quantize(model, feeds(16, 8, 8, 8, count=4), verify=False)
    onnx.checker.check_model(result.model, full_check=True)
    assert sqnr(model, result, feeds(16, 8, 8, 8, count=2, seed=1)) > 20
