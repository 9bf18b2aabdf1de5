"""Raising the opset, to 13 for preparing and to 21 for blocks, keeps what ONNX Runtime computes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import calibrant
from calibrant.backends.onnx.load import load
from calibrant.backends.onnx.maps import to_proto
from calibrant.backends.onnx.normalize import at_opset, flattened
from tests import support
from tests.backends.onnx.graphs import assert_same_outputs, build
from tests.support import normal

BRANCH = "branch () => (o) { o = Resize(x, mixed) }"
CONSTANTS = {
    "none": np.zeros(0, "f"),
    "grow": np.array([1, 1, 1.5, 2.3], "f"),
    "mixed": np.array([1, 1, 0.6, 1.7], "f"),
    "pair": np.array([1, 2], "f"),
    "row": normal(7),
    "sample": 1 + np.abs(normal(4, 6, 7)),
    "one": np.array([1]),
    "three": np.array([3]),
    "yes": np.array(True),
    "box": np.array([[0.5, 1, 4, 4.5]], "f"),
}


def assert_meaning_is_kept(opset, nodes, **constants):
    constants |= {name: value for name, value in CONSTANTS.items() if name in nodes}
    model = build(f"(float[N,4,6,7] x) => (float[] y) {{ {nodes} }}", opset, **constants)
    raised = flattened(load(model).model)
    for target in (13, 21):
        raised = at_opset(raised, target)
        assert raised.opset_imports == {"": max(opset, target)}
        assert_same_outputs(model, to_proto(raised), {"x": normal(2, 4, 6, 7)})


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, "y = ImageScaler <scale = 0.5, bias = [1.0, 2.0, 3.0, 4.0]> (x)"),
        (7, "y = Affine <alpha = 2.0, beta = 1.0> (x)"),
        (7, "y = Scale <scale = 2.0> (x)"),
        (7, "y = ScaledTanh <alpha = 2.0, beta = 0.5> (x)"),
        (8, "y = ParametricSoftplus <alpha = 2.0, beta = 0.5> (x)"),
        (9, "y = DynamicSlice(x, one, three, one)"),
        (9, "y = ThresholdedRelu <alpha = 0.3> (x)"),
        (7, "y = Crop <border = [1, 2, 0, 1], scale = [2, 3]> (x)"),
        (8, "y = MeanVarianceNormalization <across_channels = 1> (x)"),
        (8, "y = MeanVarianceNormalization <normalize_variance = 0> (x)"),
        (9, "y = MeanVarianceNormalization <axes = [1, 2]> (x)"),
        (11, "y = SimplifiedLayerNormalization(x, row)"),
        (14, "y = LayerNormalization(x, row, row)"),
        (7, "y = BatchNormalization <spatial = 0> (x, sample, sample, sample, sample)"),
        (7, "z, mask = Dropout(x) y = Add(z, mask)"),
        (11, "z, mask = Dropout(x) y = Cast <to = 1> (mask)"),
        (7, "h = Cast <to = 10> (x) c = Clip <min = 0.0, max = 0.5> (h) y = Cast <to = 1> (c)"),
        (7, "d = Cast <to = 11> (x) p = Pad <pads = [0,0,1,1,0,0,2,1], value = 1.5> (d) y = Cast <to = 1> (p)"),
        (7, 'y = Upsample <mode = "linear", scales = [1.0, 1.0, 1.5, 2.0]> (x)'),
        (9, "y = Upsample(x, grow)"),
        (10, "scales = Abs(mixed) y = Resize(x, scales)"),
        (10, f"y = If <then_branch = {BRANCH}, else_branch = {BRANCH}> (yes)"),
        (11, 'y = Resize <coordinate_transformation_mode = "tf_half_pixel_for_nn"> (x, none, mixed)'),
        (11, "y = Softmax(x)"),
        (11, "y = LogSoftmax <axis = 2> (x)"),
        (11, "y = Hardmax <axis = -2> (x)"),
        (7, "s = Scale(x) y = Softmax <axis = 2> (s)"),
        (10, "y = RoiAlign <output_height = 2, output_width = 2> (x, box, one)"),
        (13, "y, z = Split <axis = 1> (x)"),
        (18, "y = GroupNormalization <num_groups = 2> (x, pair, pair)"),
    ],
)
def test_operators_that_changed_or_were_retired(opset, nodes):
    assert_meaning_is_kept(opset, nodes)


@settings(max_examples=20)
@given(st.sampled_from(["nearest", "linear"]), st.lists(st.integers(3, 30), min_size=2, max_size=2))
def test_resize_of_opset_10(mode, tenths):
    scales = np.array([10, 10, *tenths], "f") / 10
    assert_meaning_is_kept(10, f'y = Resize <mode = "{mode}"> (x, scales)', scales=scales)


@settings(max_examples=10)
@given(st.lists(st.integers(0, 2), min_size=4, max_size=4))
def test_crop(border):
    assert_meaning_is_kept(7, f"y = Crop <border = {border}> (x)")


LATE_NODES = {
    "GroupNormalization": (18, "y = GroupNormalization <num_groups = 2> (c, pair, pair)"),
    "ReduceMean": (13, "m = ReduceMean <axes = [2]> (c) y = Add(c, m)"),
    "Split": (13, "a, b = Split <axis = 1> (c) y = Concat <axis = 1> (b, a)"),
    "GridSample": (16, 'y = GridSample <mode = "bicubic"> (c, grid)'),
    "BatchNormalization": (13, "r = Relu(c) y = BatchNormalization(r, four, four, four, four)"),
}


@pytest.mark.parametrize("options", [{"target": "qnn"}, {"activations": "uint16"}], ids=str)
@pytest.mark.parametrize("kind", LATE_NODES)
def test_a_plan_still_fits_once_the_opset_is_raised_for_it(kind, options):
    opset, nodes = LATE_NODES[kind]
    given = {"pair": CONSTANTS["pair"], "four": 1 + np.abs(normal(4)), "grid": normal(1, 6, 7, 2, scale=0.4)}
    text = f"(float[1, 4, 6, 7] x) => (float[1, 4, 6, 7] y) {{ c = Conv(x, w) {nodes} }}"
    model = support.build(text, opset, w=(4, 4, 1, 1), **{name: given[name] for name in given if name in nodes})
    data = support.feeds(1, 4, 6, 7, count=8)
    assert support.sqnr(model, calibrant.quantize(model, data, verify=False, **options).model, data) > 30
