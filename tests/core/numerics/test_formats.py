import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

from calibrant import Scheme
from calibrant.core.numerics import FORMATS, FloatFormat, IntegerFormat

FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], "f")


@pytest.fixture(autouse=True)
def added_formats(monkeypatch):
    monkeypatch.setitem(FORMATS, "fp4", FloatFormat("fp4", ml_dtypes.float4_e2m1fn, opset=23))
    monkeypatch.setitem(FORMATS, "uint4", IntegerFormat("uint4", ml_dtypes.uint4, opset=21))


def test_one_entry_adds_a_float_format_of_four_bits():
    values = np.linspace(-7, 7, 1000, dtype="f")  # no ties
    nearest = FP4_VALUES[np.abs(np.abs(values)[:, None] - FP4_VALUES).argmin(axis=1)]
    np.testing.assert_array_equal(Scheme("fp4").grid(-6, 6).snap(values), np.sign(values) * nearest)


def test_one_entry_adds_an_integer_format():
    codes = Scheme("uint4").grid(-5, 10).quantize([-9, -5, 0, 0.5, 1.5, 99])
    np.testing.assert_array_equal(codes, np.array([0, 0, 5, 5, 7, 15], np.uint8), strict=True)


@pytest.mark.parametrize("name", ["int4", "uint4", "fp4", "int8", "fp8"])
@pytest.mark.parametrize("width", [1, 6, 7])
def test_each_row_is_packed_as_onnx_packs_it(name, width):
    values = np.random.default_rng(0).normal(size=(5, width))
    number = FORMATS[name]
    codes = Scheme(name).fit(values).quantize(values)
    for row, packed in zip(codes, number.pack(codes), strict=True):
        assert packed.tobytes() == numpy_helper.from_array(row.astype(number.element_type)).raw_data
