import pytest

from calibrant import CalibrantError
from calibrant.core.stats.tensorrt_cache import CalibrationAlgoType, CalibrationCache, looks_like_cache


@pytest.mark.parametrize(
    ("header", "algorithm", "settings"),
    [
        ("TRT-8601-EntropyCalibration2", 2, ("8601", None, None)),
        ("TRT-8XXX-MinMaxCalibration", 3, ("8XXX", None, None)),
        ("1", 1, (None, None, None)),
        ("0 3ff0000000000000 3fefffeb074a771d", 0, (None, 0.99999, 1.0)),
    ],
)
def test_each_header_is_read_and_written(header, algorithm, settings, tmp_path):
    content = f"{header}\nonnx::Add_1: 3f800000\n".encode()
    cache = CalibrationCache.from_bytes(content)
    version, quantile, cutoff = settings
    assert (dict(cache), cache.algorithm) == ({"onnx::Add_1": 1.0}, algorithm)
    assert (cache.version, cache.quantile, cache.regression_cutoff) == settings
    made = CalibrationCache(cache, algorithm, version=version, quantile=quantile, regression_cutoff=cutoff)
    made.save(tmp_path / "cache")
    assert (tmp_path / "cache").read_bytes() == content
    assert looks_like_cache(tmp_path / "cache")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_edited_cache_keeps_its_bytes_until_its_header_changes(encoding, tmp_path):
    content = "\r\n TRT-8601-EntropyCalibration2 \r\nx: 3F800000\r\n\0".encode(encoding)
    (tmp_path / "cache").write_bytes(content)
    assert looks_like_cache(tmp_path / "cache")
    cache = CalibrationCache.load(tmp_path / "cache")
    assert cache.to_bytes() == content
    cache.algorithm = CalibrationAlgoType.MINMAX_CALIBRATION
    assert cache.to_bytes() == b"TRT-8601-MinMaxCalibration\nx: 3f800000\n"


@pytest.mark.parametrize(("given", "written"), [("8.6.1", "8601"), ("10.3", "100300"), (100100, "100100")])
def test_versions(given, written):
    assert CalibrationCache({}, version=given).header == f"TRT-{written}-EntropyCalibration2"


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "does not start"), (b"1\nx: 3f80", "line 2"), (b"1\nx: 3f800000\n\nx: 0", "line 4, gives 'x' a second")],
)
def test_errors_name_the_line(content, message):
    with pytest.raises(CalibrantError, match=message):
        CalibrationCache.from_bytes(content)


def test_statistics_span_exactly_127_steps():
    stats = CalibrationCache({"x": 0.1, "zero": 0.0, "nan": float("nan")}).to_statistics()
    assert {name: (each.min_val, each.max_val) for name, each in stats.items()} == {"x": (-0.1 * 127, 0.1 * 127)}
