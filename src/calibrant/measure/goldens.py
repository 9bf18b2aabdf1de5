"""Goldens: one JSON file for each tensor, holding its `weights`, `scale` and `zero_point`, or its `min` and `max`."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import xxhash

from calibrant.errors import CalibrantError
from calibrant.files import PathLike, check_version, read_json, write_text
from calibrant.network.graph import Network
from calibrant.network.qdq import find_qdq_tensors

VERSION = 1
MAX_GOLDEN_BYTES = 1 << 30
QUANTIZED_FIELDS = ("weights", "scale", "zero_point")
_LONGEST_NAME = 180
_MARK = f'{{"version": {VERSION}, "tensor": '

Fields = Mapping[str, Any]


def mismatches(name: str, actual: Fields, file: Path, fields: Collection[str]) -> list[str]:
    """What differs between a tensor and its golden. Comparing nothing is a mismatch too."""
    golden = read_json(file, MAX_GOLDEN_BYTES)
    if not isinstance(golden, dict):
        raise CalibrantError(f"{file} is not a golden: it holds no JSON object. Write it again.")
    check_version(golden.get("version", VERSION), VERSION, file)
    golden = {key.lower(): value for key, value in golden.items()}
    compared = [field for field in fields if field in golden]
    if not compared:
        return [f"{name}: its golden has no {' or '.join(fields)}"]
    found = []
    for field in compared:
        try:
            expected = np.array(golden[field], np.float64)
        except (TypeError, ValueError, OverflowError) as error:
            raise CalibrantError(f"{file}: {field!r} is not an array of numbers. Write the golden again.") from error
        problem = _difference(field, np.asarray(actual[field]), expected) if field in actual else "is missing"
        found += [f"{name}: {field} {problem}"] * bool(problem)
    return found


def _difference(field: str, actual: np.ndarray, expected: np.ndarray) -> str | None:
    # One number may stand for all channels of a parameter, but never for weights.
    if (actual.size != expected.size and (expected.size != 1 or field == "weights")) or not actual.size:
        return f"has shape {actual.shape}, expected {expected.shape}"
    if field == "weights" and np.squeeze(actual).shape != np.squeeze(expected).shape:
        return f"has shape {actual.shape}, expected {expected.shape}"
    expected = np.broadcast_to(expected.ravel(), actual.size).reshape(actual.shape)
    if actual.dtype.kind in "iu":
        allowed = np.full(actual.shape, 5.0 if field == "weights" and actual.dtype == np.int64 else 1.0)
    else:
        allowed = 1e-5 + 1e-5 * np.abs(expected)
        allowed = np.minimum(allowed, 1e-4 * np.abs(expected)) if field == "scale" else allowed
    excess = np.nan_to_num(np.abs(actual - expected) - allowed, nan=np.inf)
    if not (wrong := int(np.count_nonzero(excess > 0))):
        return None
    worst = np.unravel_index(np.argmax(excess), actual.shape)
    return (
        f"differs in {wrong} of {actual.size} elements; the worst, at {list(map(int, worst))}, "
        f"is {actual[worst]:.9g}, expected {expected[worst]:.9g}"
    )


def check_model(network: Network, name: str, folder: PathLike) -> tuple[int, list[str]]:
    """The number of tensors, and what differs. A tensor without a golden fails, and so does the reverse."""
    if not Path(folder).is_dir():
        raise CalibrantError(f"{folder} is not a folder of goldens. Create it with --update.")
    tensors = _tensors(network, name)
    files = {name: Path(folder, file) for name, file in _file_names(tensors).items()}
    failures = []
    for name, file in files.items():
        failures += (
            mismatches(name, tensors[name], file, QUANTIZED_FIELDS) if file.is_file() else [f"{name}: has no golden"]
        )
    return len(tensors), failures + [
        f"{file.name}: no such tensor in the model" for file in _others(folder, files.values())
    ]


def update_goldens(network: Network, name: str, folder: PathLike) -> int:
    """Goldens of tensors that are gone are removed, if Calibrant wrote them."""
    tensors = _tensors(network, name)
    files = {name: Path(folder, file) for name, file in _file_names(tensors).items()}
    for name, file in files.items():
        fields = {field: values.tolist() for field, values in tensors[name].items()}
        write_text(file, json.dumps({"version": VERSION, "tensor": name, **fields}) + "\n")
    for file in _others(folder, files.values()):
        with file.open("rb") as stale:
            ours = stale.read(len(_MARK)) == _MARK.encode()
        if ours:
            file.unlink()
    return len(tensors)


def _others(folder: PathLike, known: Iterable[Path]) -> Iterator[Path]:
    yield from sorted({file for file in Path(folder).glob("*.json") if file.is_file()} - set(known))


def _tensors(network: Network, name: str) -> dict[str, dict[str, np.ndarray]]:
    tensors: dict[str, dict[str, np.ndarray]] = {}
    for found in find_qdq_tensors(network):
        fields = {"scale": found.scale, "zero_point": found.zero_point}
        if found.is_constant:
            codes = network.constants[found.tensor].read()
            fields["weights"] = codes.astype(
                np.float32 if "float" in codes.dtype.name else np.int32
            )  # or what Q rounds
        tensors[found.op.outputs[0] if found.tensor in tensors else found.tensor] = fields
    if not tensors:
        raise CalibrantError(f"{name} has no QuantizeLinear or DequantizeLinear to check. Give the quantized model.")
    return tensors


def _file_names(names: Collection[str]) -> dict[str, str]:
    """Distinct even where letter case is ignored, and never a path."""
    stems = {name: quote(name, safe="").replace(".", "%2E", name.startswith(".")) for name in names}
    counts = Counter(stem.lower() for stem in stems.values())
    for name, stem in stems.items():
        if counts[stem.lower()] > 1 or len(stem) > _LONGEST_NAME:
            stems[name] = f"{stem[:_LONGEST_NAME]}+{xxhash.xxh3_64_hexdigest(name.encode())}"
    return {name: f"{stem}.json" for name, stem in stems.items()}
