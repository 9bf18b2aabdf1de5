"""Seeded random graphs. Each takes `t0` of the shape (N, 8, 8, 8), and gives one or two tensors of that shape."""

import numpy as np
from hypothesis import strategies as st

from tests.support import build, normal

STEPS = {
    "conv": "{y} = Conv <pads = [1, 1, 1, 1]> ({x}, k{i}, b{i})",
    "shared": "{y} = Conv <pads = [1, 1, 1, 1]> ({x}, k0)",
    "depthwise": "{y} = Conv <pads = [1, 1, 1, 1], group = 8> ({x}, d{i})",
    "transposed": "{y} = ConvTranspose <pads = [1, 1, 1, 1]> ({x}, k{i}, b{i})",
    "linear": "{y}m = MatMul({x}, m{i}) {y} = Add(b{i}, {y}m)",
    "unbiased": "{y} = MatMul({x}, m{i})",
    "norm": "{y} = LayerNormalization({x}, g{i}, b{i})",
    "batch norm": "{y} = BatchNormalization({x}, g{i}, b{i}, b0, g0)",
    "relu": "{y} = Relu({x})",
    "leaky": "{y} = LeakyRelu({x})",
    "clip": "{y} = Clip({x}, zero, two)",
    "scale": "{y} = Mul({x}, g{i})",
    "add": "{y} = Add({x}, {other})",
    "pool": "{y} = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> ({x})",
    "average": "{y} = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> ({x})",
    "turn": "{y} = Transpose <perm = [0, 3, 2, 1]> ({x})",
    "reshape": "{y}s = Shape({other}) {y} = Reshape({x}, {y}s)",
    "concat": "{y}c = Concat <axis = 1> ({x}, {other}) {y} = Conv({y}c, j{i})",
}


def random_graphs():
    step = st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9))
    return st.builds(graph_of, st.lists(step, min_size=1, max_size=7), st.integers(0, 9))


def graph_of(steps, shown):
    """Each step is a kind, and the number of its second input. `shown` picks a further output."""
    lines, weights = [], {"zero": np.float32(0), "two": np.float32(2)}
    for i, (kind, other) in enumerate(steps):
        lines.append(STEPS[kind].format(x=f"t{i}", y=f"t{i + 1}", other=f"t{other % (i + 1)}", i=i))
        sizes = np.roll(np.geomspace(0.3, 2, 8, dtype="f"), i)
        weights |= {f"k{i}": normal(8, 8, 3, 3, seed=i, scale=0.1) * sizes[:, None, None, None], f"d{i}": (8, 1, 3, 3)}
        weights |= {f"m{i}": (8, 8), f"b{i}": (8,), f"g{i}": sizes, f"j{i}": (8, 16, 1, 1)}
    outputs = ", ".join(f"float[N, 8, 8, 8] t{i}" for i in sorted({len(steps), shown % len(steps) + 1}))
    return build(f"(float[N, 8, 8, 8] t0) => ({outputs}) {{ {' '.join(lines)} }}", **weights)
