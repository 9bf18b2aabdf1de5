"""Goldens: one JSON file for each tensor, holding its `weights`, `scale` and `zero_point`, or its `min` and `max`."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import xxhash

from calibrant.core.network.graph import Network
from calibrant.core.network.qdq import find_qdq_tensors
from calibrant.core.network.weighted import bits_of
from calibrant.errors import CalibrantError
from calibrant.support.files import PathLike, check_version, read_json, write_text

VERSION = 1
MAX_GOLDEN_BYTES = 1 << 30
QUANTIZED_FIELDS = ("weights", "scale", "zero_point")
_LONGEST_NAME = 180  # of a file, with room for a digest within the usual limit of 255
_MARK = f'{{"version": {VERSION}, "tensor": '  # how a golden starts that Calibrant wrote

# ONE's tolerances: a code may be off by one, a 64-bit bias by five, and a float by this, absolute and relative.
_BIAS_STEPS = 5
_FLOAT_TOLERANCE = 1e-5
_SCALE_TOLERANCE = 1e-4  # relative only, since a scale may be smaller than the absolute one
# With fewer bits than this, one step is no rounding detail: at 4 bits it is a fifteenth of the range.
_FEWEST_BITS_WITH_TOLERANCE = 8

Fields = Mapping[str, Any]


@dataclass(frozen=True)
class _Tensor:
    fields: Mapping[str, np.ndarray]
    bits: int


def mismatches(name: str, actual: Fields, file: Path, fields: Collection[str], steps: int = 1) -> list[str]:
    """What differs between a tensor and its golden, where a code may be off by `steps`. Comparing nothing fails too."""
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
        problem = _difference(field, np.asarray(actual[field]), expected, steps) if field in actual else "is missing"
        if problem:
            found.append(f"{name}: {field} {problem}")
    return found


def _difference(field: str, actual: np.ndarray, expected: np.ndarray, steps: int) -> str | None:
    if not _have_one_shape(field, actual, expected):
        return f"has shape {actual.shape}, expected {expected.shape}"
    expected = np.broadcast_to(expected.ravel(), actual.size).reshape(actual.shape)
    excess = np.nan_to_num(np.abs(actual - expected) - _tolerance(field, actual, expected, steps), nan=np.inf)
    wrong = int(np.count_nonzero(excess > 0))
    if not wrong:
        return None
    worst = np.unravel_index(np.argmax(excess), actual.shape)
    return (
        f"differs in {wrong} of {actual.size} elements; the worst, at {list(map(int, worst))}, "
        f"is {actual[worst]:.9g}, expected {expected[worst]:.9g}"
    )


def _have_one_shape(field: str, actual: np.ndarray, expected: np.ndarray) -> bool:
    """One number may stand for all channels of a parameter, but never for weights."""
    if not actual.size:
        return False
    if field == "weights":
        return np.squeeze(actual).shape == np.squeeze(expected).shape
    return expected.size in (actual.size, 1)


def _tolerance(field: str, actual: np.ndarray, expected: np.ndarray, steps: int) -> np.ndarray | int:
    if field == "weights" and actual.dtype == np.int64:
        return _BIAS_STEPS
    if actual.dtype.kind in "iu":
        return steps
    allowed = _FLOAT_TOLERANCE * (1 + np.abs(expected))
    if field == "scale":
        return np.minimum(allowed, _SCALE_TOLERANCE * np.abs(expected))
    return allowed


def check_model(network: Network, name: str, folder: PathLike) -> tuple[int, list[str]]:
    """The number of tensors, and what differs. A tensor without a golden fails, and so does the reverse."""
    if not Path(folder).is_dir():
        raise CalibrantError(f"{folder} is not a folder of goldens. Create it with --update.")
    tensors = _tensors(network, name)
    files = _files(tensors, folder)
    failures = []
    for tensor_name, tensor in tensors.items():
        if files[tensor_name].is_file():
            steps = 1 if tensor.bits >= _FEWEST_BITS_WITH_TOLERANCE else 0
            failures += mismatches(tensor_name, tensor.fields, files[tensor_name], QUANTIZED_FIELDS, steps)
        else:
            failures.append(f"{tensor_name}: has no golden")
    failures += [f"{file.name}: no such tensor in the model" for file in _other_files(folder, files.values())]
    return len(tensors), failures


def update_goldens(network: Network, name: str, folder: PathLike) -> int:
    """Gives the number of tensors. Goldens of tensors that are gone are removed, if Calibrant wrote them."""
    tensors = _tensors(network, name)
    files = _files(tensors, folder)
    for tensor_name, tensor in tensors.items():
        fields = {field: values.tolist() for field, values in tensor.fields.items()}
        golden = json.dumps({"version": VERSION, "tensor": tensor_name, **fields}) + "\n"
        write_text(files[tensor_name], golden, MAX_GOLDEN_BYTES)
    for file in _other_files(folder, files.values()):
        with file.open("rb") as stale:
            is_ours = stale.read(len(_MARK)) == _MARK.encode()
        if is_ours:
            file.unlink()
    return len(tensors)


def _other_files(folder: PathLike, known: Iterable[Path]) -> list[Path]:
    return sorted({file for file in Path(folder).glob("*.json") if file.is_file()} - set(known))


def _tensors(network: Network, name: str) -> dict[str, _Tensor]:
    tensors: dict[str, _Tensor] = {}
    for found in find_qdq_tensors(network):
        fields = {"scale": found.scale, "zero_point": found.zero_point}
        if found.is_constant:  # codes, or the float weight that a QuantizeLinear rounds
            stored = network.constants[found.tensor].read()
            fields["weights"] = stored.astype(np.float32 if "float" in stored.dtype.name else np.int32)
        is_quantized_twice = found.tensor in tensors
        tensors[found.op.outputs[0] if is_quantized_twice else found.tensor] = _Tensor(fields, bits_of(found.dtype))
    tensors |= {weight: tensor for weight, tensor in _scaled_weights(network) if weight not in tensors}
    if not tensors:
        raise CalibrantError(f"{name} has no QuantizeLinear or DequantizeLinear to check. Give the quantized model.")
    return tensors


def _scaled_weights(network: Network) -> Iterator[tuple[str, _Tensor]]:
    """Codes that are dequantized by a Cast, perhaps a Sub, and a Mul, which a runtime works out when it loads them."""
    for op in network.ops:
        if op.kind != "Cast" or op.input(0) not in network.constants:
            continue
        fields = {"zero_point": np.zeros((), np.int32)}
        consumer = network.only_consumer(op.outputs[0])
        if consumer and consumer.kind == "Sub" and consumer.input(1) in network.constants:
            fields["zero_point"] = network.constants[consumer.input(1)].read().astype(np.int32)
            consumer = network.only_consumer(consumer.outputs[0])
        if consumer is None or consumer.kind != "Mul" or consumer.input(1) not in network.constants:
            continue
        codes = network.constants[op.input(0)].read()
        if "int" in codes.dtype.name and bits_of(codes.dtype.name) <= 16:
            fields["scale"] = network.constants[consumer.input(1)].read().astype(np.float32)
            fields["weights"] = codes.astype(np.int32)
            yield op.input(0), _Tensor(fields, bits_of(codes.dtype.name))


def _files(names: Collection[str], folder: PathLike) -> dict[str, Path]:
    """Each tensor's file. They are distinct even where letter case is ignored, not hidden, and inside the folder."""
    stems = {name: quote(name, safe="") for name in names}
    stems = {name: "%2E" + stem[1:] if stem.startswith(".") else stem for name, stem in stems.items()}
    counts = Counter(stem.lower() for stem in stems.values())
    for name, stem in stems.items():
        if counts[stem.lower()] > 1 or len(stem) > _LONGEST_NAME:
            stems[name] = f"{stem[:_LONGEST_NAME]}+{xxhash.xxh3_64_hexdigest(name.encode())}"
    return {name: Path(folder, f"{stem}.json") for name, stem in stems.items()}
