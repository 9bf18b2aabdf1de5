"""Calibration tables, as ONNX Runtime's own quantizer reads them."""

import numpy as np
import onnx
from onnxruntime.quantization import quantize_static

import calibrant
from calibrant.interop.onnxruntime import write_calibration_table
from tests.support import build, feeds, sqnr


def test_a_table_holds_the_tensors_that_preparing_folds_away(tmp_path):
    text = """(float[N, 4, 6, 6] x) => (float[N, 4, 6, 6] y) {
        c = Conv(x, w) n = BatchNormalization(c, gain, offset, mean, variance) y = Conv(n, v) }"""
    weights = {"w": (4, 4, 1, 1), "v": (4, 4, 1, 1), "offset": (4,), "mean": (4,)}
    model = build(text, **weights, gain=np.full(4, 0.1, "f"), variance=np.ones(4, "f"))
    data = feeds(16, 4, 6, 6)
    onnx.save(model, tmp_path / "model.onnx")
    write_calibration_table(calibrant.calibrate(model, data), tmp_path)
    ranges = tmp_path / "calibration.json"
    quantize_static(tmp_path / "model.onnx", tmp_path / "q.onnx", None, calibration_cache_path=ranges)
    assert sqnr(model, onnx.load(tmp_path / "q.onnx"), data) > 25


def test_a_magnitude_covers_the_lowest_value_too(tmp_path):
    model = build("(float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }")
    write_calibration_table(calibrant.calibrate(model, [np.array([[-3, 1]], "f")]), tmp_path)
    assert "x 3.0\n" in (tmp_path / "calibration.cache").read_text()
