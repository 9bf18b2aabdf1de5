import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibrant import CalibrantError, Scheme
from tests.support import build, normal, session


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("granularity", ["tensor", "channel"])
def test_rounding_is_exactly_onnx_runtimes(dtype, symmetric, granularity):
    values = normal(6, 500) * np.geomspace(1e-3, 50, 6, dtype="f")[:, None]
    grid = Scheme(dtype, symmetric=symmetric, granularity=granularity).fit(values * 0.8)
    values[:, :200] = (np.arange(200) - 100.5) * grid.spread(grid.scale, values.shape)  # ties
    model = build(
        f"(float[6, 500] x) => ({dtype}[6, 500] q) {{ q = QuantizeLinear <axis = 0> (x, s, z) }}",
        21,
        10,
        s=grid.scale,
        z=grid.zero_point.astype(dtype),
    )
    np.testing.assert_array_equal(grid.quantize(values), session(model).run(None, {"x": values})[0], strict=True)


def test_a_scheme_is_per_tensor_unless_told_otherwise():
    grid = Scheme("int8", symmetric=True).fit(np.array([[1.0, -2.54], [0.1, 0.2]]))
    assert (grid.scale.shape, grid.scale, grid.zero_point) == ((), np.float32(0.02), 0)


@given(st.floats(-1e6, 1e6), st.floats(0, 1e6), st.sampled_from(["int4", "int8", "uint8", "int16"]), st.booleans())
def test_a_grid_holds_zero_exactly_and_its_range_to_half_a_step(low, width, dtype, symmetric):
    grid = Scheme(dtype, symmetric=symmetric).grid(low, low + width)
    assert grid.snap(0.0) == 0
    assert np.abs(grid.snap([low, low + width]) - [low, low + width]).max() <= 0.51 * grid.scale


def test_int32_keeps_codes_that_float32_cannot():
    assert Scheme("int32", symmetric=True).grid(0, 0).quantize([2**24 + 1, 1e12]).tolist() == [2**24 + 1, 2**31 - 1]


def test_fp8_is_ml_dtypes_rounding_with_saturation():
    values = normal(4000, scale=3)
    grid = Scheme("fp8").fit(values / 2)
    expected = np.clip(values / grid.scale, -448, 448).astype(ml_dtypes.float8_e4m3fn)
    assert grid.quantize(values).tobytes() == expected.tobytes()


def test_the_last_block_may_be_short():
    values = normal(3, 70)
    grid = Scheme("int4", granularity="block", block_size=32).fit(values)
    assert grid.scale.shape == (3, 3)
    np.testing.assert_array_equal(grid.snap(values)[1, 64:], Scheme("int4").fit(values[1, 64:]).snap(values[1, 64:]))


def test_errors_name_the_choices():
    with pytest.raises(CalibrantError, match="Did you mean 'int8'"):
        Scheme("int88")
    with pytest.raises(CalibrantError, match="NaN or infinity"):
        Scheme().fit(np.array([np.inf]))


@pytest.mark.parametrize(
    ("scheme", "bounds"),
    [
        (Scheme("int8", narrow=True), (-127, 127)),
        (Scheme("int8", narrow=True, reduce_range=True), (-63, 63)),
        (Scheme("uint8", reduce_range=True), (0, 127)),
        (Scheme("int4"), (-8, 7)),
        (Scheme("fp8", narrow=True, reduce_range=True), (-448, 448)),
    ],
    ids=str,
)
def test_codes_saturate_at_the_bounds(scheme, bounds):
    assert tuple(scheme.grid(-1, 1).quantize([-1e30, 1e30]).astype(int)) == scheme.bounds == bounds


def test_scales_have_a_floor():
    grid = Scheme("uint8", granularity="channel").grid([0, 0, 0], [0, 1e-42, 255])
    assert grid.scale.tolist() == [1, np.finfo("f").tiny, 1]
    assert Scheme("uint8").grid(-1, 1, min_scale=0.5).range == (-1, 126.5)


def test_unsigned_symmetric_codes_have_zero_in_the_middle():
    assert Scheme("uint8", symmetric=True).grid(-1, 0.5).quantize([-1, 0, 1]).tolist() == [1, 128, 255]
