"""The `.calib` file, whose layout docs/formats.md gives. Version 2 added sensitivities, and 3 next extremes."""

import math
from collections.abc import Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.core.stats import trustformers
from calibrant.core.stats.activation import ActivationStats, assemble, parts_of_document, summary_of, updates_of
from calibrant.core.stats.channels import ChannelStats
from calibrant.core.stats.contents import BatchKey, BatchRecord, Contents
from calibrant.core.stats.summary import Extremes, Summary
from calibrant.core.stats.views import View, Window
from calibrant.support.archive import Arrays, archive_kind, read_archive, write_archive
from calibrant.support.files import PathLike, read_json

KIND = "statistics"
VERSION = 3

_UPDATE = np.dtype([("low", "<f4"), ("high", "<f4"), ("decay", "<f8"), ("position", "<i8"), ("digest", "<u8")])
_ESTIMATE = np.dtype([("tensor", "<u4"), ("rank", "<u4"), ("position", "<i8"), ("digest", "<u8")])


def write(path: PathLike, contents: Contents) -> None:
    """Save statistics. Equal ones give the same bytes, however they were collected."""
    arrays: Arrays = {}
    tensors = [
        {"name": name, **_encode_tensor(contents.tensors[name], f"tensor.{index}", arrays)}
        for index, name in enumerate(sorted(contents.tensors))
    ]
    views = [
        _encode_view(view, contents.channels[view], f"view.{index}", arrays)
        for index, view in enumerate(sorted(contents.channels, key=repr))
    ]
    header = {
        "fingerprint": contents.fingerprint,
        "rows": contents.rows,
        "batches": sorted(contents.batches),
        "tensors": tensors,
        "views": views,
        "sensitivities": _encode_sensitivities(contents.sensitivities, arrays),
    }
    write_archive(path, KIND, VERSION, header, arrays)


def read(path: PathLike) -> Contents:
    """The statistics in a `.calib` file of any version, or in a `.json` file that trustformers saved."""
    if Path(path).suffix.lower() == ".json" and archive_kind(path) is None:
        document = read_json(path)
        if trustformers.is_calibration(document):
            return _from_trustformers(document, path)
    with read_archive(path, KIND, VERSION) as (header, arrays):
        tensors = {
            entry["name"]: _decode_tensor(entry, f"tensor.{index}", arrays)
            for index, entry in enumerate(header["tensors"])
        }
        channels = dict(
            _decode_view(entry, header["rows"], f"view.{index}", arrays) for index, entry in enumerate(header["views"])
        )
        batches = [BatchRecord(*record) for record in header["batches"]]
        sensitivities = _decode_sensitivities(header.get("sensitivities", []), arrays)
        return Contents(header["fingerprint"], header["rows"], tensors, channels, batches, sensitivities)


def _from_trustformers(layers: Mapping[str, Any], path: PathLike) -> Contents:
    tensors = {name: assemble(*parts_of_document(entry, f"{name!r} in {path}")) for name, entry in layers.items()}
    return Contents(fingerprint="", rows=0, tensors=tensors)


def _encode_tensor(stats: ActivationStats, prefix: str, arrays: Arrays) -> dict[str, Any]:
    summary = summary_of(stats)
    counts = summary.histogram.counts
    arrays[f"{prefix}.bins"] = summary.histogram.bins
    arrays[f"{prefix}.counts"] = counts.astype(np.min_scalar_type(counts.max(initial=0)))
    arrays[f"{prefix}.updates"] = np.array(updates_of(stats), _UPDATE).view(np.uint8)
    return summary.scalars()


def _decode_tensor(entry: dict[str, Any], prefix: str, arrays: Arrays) -> ActivationStats:
    bins = arrays[f"{prefix}.bins"].astype(np.int32)
    counts = arrays[f"{prefix}.counts"].astype(np.int64)
    updates = [Extremes(*update) for update in arrays[f"{prefix}.updates"].view(_UPDATE).tolist()]
    return assemble(Summary.restore(entry, bins, counts), updates)


def _encode_view(view: View, channels: ChannelStats, prefix: str, arrays: Arrays) -> dict[str, Any]:
    for part, array in channels.arrays().items():
        arrays[f"{prefix}.{part}"] = array
    window = None if view.window is None else astuple(view.window)
    return {"tensor": view.tensor, "axis": view.axis, "window": window, "seen": channels.seen}


def _decode_view(entry: dict[str, Any], rows: int, prefix: str, arrays: Arrays) -> tuple[View, ChannelStats]:
    window = None
    if entry["window"]:
        kernel, strides, dilations, pads = entry["window"]
        window = Window(tuple(kernel), tuple(strides), tuple(dilations), pads if isinstance(pads, str) else tuple(pads))
    # Restoring copies the rows, so the file's own are let go one view at a time.
    parts = {part: arrays.pop(f"{prefix}.{part}") for part in ("low", "high", "keys", "rows")}
    # Before version 3 they are not known, and count as equal to the extremes, which gives no range more room.
    parts |= {f"next_{end}": arrays.pop(f"{prefix}.next_{end}", parts[end]) for end in ("low", "high")}
    return View(entry["tensor"], entry["axis"], window), ChannelStats.restore(rows, entry["seen"], parts)


def _encode_sensitivities(sensitivities: Mapping[str, Mapping[BatchKey, np.ndarray]], arrays: Arrays) -> list[str]:
    """Return the tensors' names. All estimates share three arrays, since each array costs a line of the header."""
    names = sorted(sensitivities)
    if not names:
        return names
    index = []
    lengths: list[int] = []
    values = []
    for number, name in enumerate(names):
        for position, digest in sorted(sensitivities[name]):
            estimate = sensitivities[name][position, digest]
            index.append((number, estimate.ndim, position, digest))
            lengths.extend(estimate.shape)
            values.append(estimate.reshape(-1))
    arrays["sensitivity.index"] = np.array(index, _ESTIMATE).view(np.uint8)
    arrays["sensitivity.shapes"] = np.array(lengths, np.int64)
    arrays["sensitivity.values"] = np.concatenate(values)
    return names


def _decode_sensitivities(names: list[str], arrays: Arrays) -> dict[str, dict[BatchKey, np.ndarray]]:
    sensitivities: dict[str, dict[BatchKey, np.ndarray]] = {name: {} for name in names}
    if not names:
        return sensitivities
    lengths = arrays["sensitivity.shapes"]
    values = arrays["sensitivity.values"]
    values.flags.writeable = False
    for number, rank, position, digest in arrays["sensitivity.index"].view(_ESTIMATE).tolist():
        shape = lengths[:rank].tolist()
        size = math.prod(shape)
        sensitivities[names[number]][position, digest] = values[:size].reshape(shape)
        lengths = lengths[rank:]
        values = values[size:]
    if lengths.size or values.size:
        raise ValueError("its sensitivities are malformed")
    return sensitivities
