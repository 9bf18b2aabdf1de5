"""ONNX Runtime's calibration tables. Its `CalibrationDataReader` needs no adapter: it is accepted as data."""

import json
from pathlib import Path
from typing import Any

import flatbuffers

from calibrant.core.calibrators import Calibrator
from calibrant.core.numerics import Scheme
from calibrant.interop.ranges import tensor_ranges
from calibrant.support.files import PathLike, atomic_write, write_text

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
    data = {
        name: {"lowest": _array(low), "highest": _array(high), "CLS": "TensorData"}
        for name, (low, high) in ranges.items()
    }
    # To ONNX Runtime, "MinMax" means that the entries are ranges, however they were chosen.
    kind = {"CLS": "CalibrationMethod", "value": "CalibrationMethod.MinMax"}
    magnitudes = {name: repr(max(-low, high)) for name, (low, high) in sorted(ranges.items())}
    write_text(
        Path(folder, "calibration.json"), json.dumps({"CLS": "TensorsData", "data": data, "calibration_method": kind})
    )
    write_text(Path(folder, "calibration.cache"), "".join(f"{name} {value}\n" for name, value in magnitudes.items()))
    with atomic_write(Path(folder, "calibration.flatbuffers")) as temporary:
        temporary.write_bytes(_flatbuffer(magnitudes))


def _array(value: float) -> dict[str, Any]:
    return {"data": [value], "dtype": "float32", "CLS": "numpy.array"}


def _flatbuffer(entries: dict[str, str]) -> bytes:
    """ONNX Runtime's `TrtTable`: a table that holds a vector of key and value tables."""
    builder = flatbuffers.Builder()

    def table(*fields: int) -> int:
        builder.StartObject(len(fields))
        for slot, offset in enumerate(fields):
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        return builder.EndObject()

    pairs = [table(builder.CreateString(name), builder.CreateString(value)) for name, value in entries.items()]
    builder.StartVector(4, len(pairs), 4)
    for pair in reversed(pairs):
        builder.PrependUOffsetTRelative(pair)
    builder.Finish(table(builder.EndVector()))
    return bytes(builder.Output())
