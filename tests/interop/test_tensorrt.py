"""TensorRT's calibrators and caches, and ONNX Runtime's tables."""

import json
import struct

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from onnxruntime.quantization.CalTableFlatBuffers.TrtTable import TrtTable

import calibrant
from calibrant import CalibrantError, CalibrantWarning
from calibrant.interop import tensorrt as trt
from tests.support import feeds, initializers, mlp, sqnr, strict_json

DATA = feeds(64, 32)
MAGNITUDES = np.abs([feed["x"] for feed in DATA])


def calibrator(base, cache=None, **methods):
    class Own(base):
        def __init__(self):
            base.__init__(self)
            self.batches, self.asked, self.cache = iter(DATA), 0, cache

        def get_batch(self, names):
            self.asked += 1
            feed = next(self.batches, None)
            return feed and [feed[name] for name in names]

        def read_calibration_cache(self):
            return self.cache

        def write_calibration_cache(self, cache):
            self.cache = bytes(cache)

    return type("Own", (Own,), methods)()


@pytest.mark.parametrize(
    ("base", "header"),
    [
        (trt.IInt8EntropyCalibrator, b"1\n"),
        (trt.IInt8EntropyCalibrator2, b"TRT-8601-EntropyCalibration2\n"),
        (trt.IInt8MinMaxCalibrator, b"TRT-8601-MinMaxCalibration\n"),
        (trt.IInt8LegacyCalibrator, b"0 3ff0000000000000 3fefffeb074a771d\n"),
    ],
)
def test_each_kind_writes_a_cache_and_then_needs_no_batch(base, header):
    first = calibrator(base)
    cache = trt.calibrate(mlp(), first)
    assert (first.cache.startswith(header), first.asked) == (True, 13)
    assert 0.6 < 127 * cache["x"] / MAGNITUDES.max() < 1.001
    second = calibrator(base, first.cache)
    assert (dict(trt.calibrate(mlp(), second)), second.asked) == (dict(cache), 0)


def test_minmax_writes_the_bits_of_the_peak_over_127():
    own = calibrator(trt.IInt8MinMaxCalibrator)
    trt.calibrate(mlp(), own)
    assert f"\nx: {struct.pack('>f', float(MAGNITUDES.max()) / 127).hex()}\n".encode() in own.cache


def legacy(quantile, cutoff, cache=None):
    return calibrator(
        trt.IInt8LegacyCalibrator, cache, get_quantile=lambda _: quantile, get_regression_cutoff=lambda _: cutoff
    )


def test_legacy_settings():
    assert 127 * trt.calibrate(mlp(), legacy(0.5, 1))["x"] == pytest.approx(np.median(MAGNITUDES), rel=2**-9)
    assert 127 * trt.calibrate(mlp(), legacy(1, 0.5))["x"] == pytest.approx(MAGNITUDES.max() / 2)
    with pytest.raises(CalibrantError, match="fractions"):
        trt.calibrate(mlp(), legacy(99.9, 1))


def test_a_cache_that_does_not_suit_is_not_used():
    made = trt.calibrate(mlp(), legacy(0.9, 1)).to_bytes()
    older = trt.calibrate(mlp(), calibrator(trt.IInt8MinMaxCalibrator), version=7200).to_bytes()
    others = (
        legacy(0.99, 1, made),
        legacy(0.9, 0.5, made),
        legacy(0.9, 1, made[:-4]),
        calibrator(trt.IInt8EntropyCalibrator2, older),
    )
    for own in (*others, calibrator(trt.IInt8MinMaxCalibrator, older)):
        with pytest.warns(CalibrantWarning, match="Calibrating again"):
            trt.calibrate(mlp(), own, version="10.3")
        assert own.asked == 13


def test_a_device_address_gets_advice():
    with pytest.raises(CalibrantError, match="NumPy array or PyTorch tensor"):
        trt.calibrate(mlp(), calibrator(trt.IInt8MinMaxCalibrator, get_batch=lambda *_: [0x7F0000]))


def test_real_caches_are_written_back_byte_for_byte(shared, cli):
    files = sorted((shared / "data/tensorrt_caches").glob("*.cache"))
    assert len(files) == 6
    for file in files:
        cache = trt.CalibrationCache.load(file)
        settings = {name: getattr(cache, name) for name in ("version", "quantile", "regression_cutoff")}
        assert (
            trt.CalibrationCache(dict(cache), cache.algorithm, **settings).to_bytes()
            == cache.to_bytes()
            == file.read_bytes()
        )
        assert len(strict_json(cli("inspect", file, "--json").out)["tensors"]) == file.read_text().count("\n") - 1


def test_odd_names_and_line_ends():
    content = "\ufeffTRT-8XXX-EntropyCalibration2 \r\n\r\nonnx::MatMul_1: 3c010204\r\n".encode()
    content += "(Unnamed Layer* 1) [é]_output: 3F800000".encode()
    cache = trt.CalibrationCache.from_bytes(content)
    assert dict(cache) == {"onnx::MatMul_1": np.float32(1 / 127), "(Unnamed Layer* 1) [é]_output": 1.0}
    assert (cache.version, cache.to_bytes()) == ("8XXX", content)


def test_a_cache_becomes_an_explicit_model_without_data(cli, case):
    stats, path = case.folder / "s.calib", case.folder / "old.cache"
    cli("calibrate", case.model, "--data", case.data, "-o", stats)
    cli("export", stats, "--format", "tensorrt", "--method", "minmax", "--tensorrt-version", "10.3.0", "-o", path)
    lines = path.read_text().splitlines()
    assert lines[0] == "TRT-100300-MinMaxCalibration"
    path.write_text("\n".join([line for line in lines if not line.startswith("t:")] + ["ONNXTRT_Broadcast: 3c010204"]))
    run = cli("quantize", case.model, "--stats", path, "--target", "tensorrt", "-o", case.out)
    assert (run.status, "'ONNXTRT_Broadcast'" in run.err, "no range for 't'" in run.err) == (0, True, True)
    written, cache = initializers(onnx.load(case.out)), trt.CalibrationCache.load(path)
    assert [(written[f"{name}_scale"], written[f"{name}_zero_point"]) for name in "xr"] == [
        (cache["x"], 0),
        (cache["r"], 0),
    ]
    assert sqnr(case.model, case.out, DATA, optimize=False) > 25


def test_onnx_runtime_reads_the_tables(cli, case):
    calibrant.calibrate(mlp(), [np.clip(feed["x"] * 9, -5, 2) for feed in DATA]).save(case.folder / "s.calib")
    cli("export", case.folder / "s.calib", "--format", "onnxruntime", "-o", case.folder / "tables")
    assert "x 5.0" in (case.folder / "tables/calibration.cache").read_text().splitlines()
    table = TrtTable.GetRootAs((case.folder / "tables/calibration.flatbuffers").read_bytes(), 0)
    assert {table.Dict(i).Key(): table.Dict(i).Value() for i in range(table.DictLength())}[b"x"] == b"5.0"
    ranges = case.folder / "tables/calibration.json"
    assert json.loads(ranges.read_text())["data"]["x"]["lowest"]["data"] == [-5.0]
    quantize_static(case.model, case.out, None, activation_type=QuantType.QUInt8, calibration_cache_path=ranges)
    assert initializers(onnx.load(case.out))["x_scale"] == pytest.approx(7 / 255)


def test_a_calibration_data_reader_is_data():
    class Reader(CalibrationDataReader):
        batches = iter(DATA)

        def get_next(self):
            return next(self.batches, None)

    assert calibrant.quantize(mlp(), Reader()).model == calibrant.quantize(mlp(), DATA).model
