"""ONNX Runtime's calibration tables. Its `CalibrationDataReader` needs no adapter: it is accepted as data."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.core.calibrators import Calibrator
from calibrant.core.numerics import Scheme
from calibrant.interop.ranges import tensor_ranges
from calibrant.support.files import PathLike, write_bytes

__all__ = ["write_calibration_table"]


def write_calibration_table(stats: Any, folder: PathLike, method: Calibrator | str = "minmax") -> None:
    """Write calibration.json with each tensor's range, and calibration.cache and .flatbuffers with its magnitude.

    The first is for `quantize_static`, and the other two for the TensorRT execution provider.

    Args:
        stats: `Statistics`, a TensorRT `CalibrationCache`, or the path of either.
        folder: Where the three files go.
        method: The calibrator that chooses the ranges, or its name. It cannot be "auto", which changes weights too.
    """
    ranges = tensor_ranges(stats, method, Scheme("uint8"))
    magnitudes = {name: max(-low, high) for name, (low, high) in ranges.items()}
    _write(ranges, folder, ["calibration.json"])
    # Its writer takes the highest value for the magnitude, and would miss a lowest one that is further from 0.
    symmetric = {name: (-magnitude, magnitude) for name, magnitude in magnitudes.items()}
    _write(symmetric, folder, ["calibration.cache", "calibration.flatbuffers"])


def _write(ranges: Mapping[str, tuple[float, float]], folder: PathLike, names: Sequence[str]) -> None:
    from onnxruntime import quantization
    from onnxruntime.quantization.calibrate import TensorsData

    arrays = {name: tuple(np.array([bound], np.float32) for bound in bounds) for name, bounds in ranges.items()}
    with tempfile.TemporaryDirectory(prefix="calibrant-") as scratch:
        # To ONNX Runtime, MinMax means that the entries are ranges, however they were chosen.
        quantization.write_calibration_table(TensorsData(quantization.CalibrationMethod.MinMax, arrays), scratch)
        for name in names:
            write_bytes(Path(folder, name), Path(scratch, name).read_bytes())
