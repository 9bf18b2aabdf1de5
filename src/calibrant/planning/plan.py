"""`Plan`: what was decided and why. With the float model, it is all that is needed to write the quantized one."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import numpy as np
import xxhash

from calibrant.archive import Arrays, read_archive, write_archive
from calibrant.files import PathLike
from calibrant.numerics import Grid, Scheme

KIND = "plan"
VERSION = 1


@dataclass(frozen=True, eq=False)
class LayerPlan:
    name: str
    kind: str
    mode: str  # "static", "per-row", "dynamic", "weights" or "float"
    reason: str
    grid: Grid | None = None  # of `codes`, a matrix of (outputs, inputs)
    codes: np.ndarray | None = None
    bias: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class ActivationPlan:
    """Quantizes `(tensor - shift) * gain` for `readers`, or for all of them. Without a grid it only rescales."""

    tensor: str
    grid: Grid | None
    readers: list[str] | None
    reason: str
    gain: np.ndarray | None = None
    shift: np.ndarray | None = None
    row_floor: float | None = None  # each row is also divided by its peak, or by this if it is more
    row_magnitudes: bool = False  # the peak is the largest magnitude, not the largest value
    restored: bool = False  # the tensor holds shift and gain already, and they are undone after its quantizer


@dataclass(frozen=True, eq=False)
class ConstantPlan:
    """New values for one constant input of an operator, or a grid for it, or both."""

    op: str
    index: int
    values: np.ndarray | None = None
    grid: Grid | None = None


@dataclass(frozen=True, eq=False)
class TablePlan:
    """An embedding table, gathered as integers. If `layer` is named, it reads that layer's codes, times `gain`."""

    name: str
    grid: Grid | None = None
    codes: np.ndarray | None = None
    layer: str | None = None
    gain: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Rescaling:
    """Tensors that keep their names but hold `(value - shift) * gain` along `axis`."""

    tensors: list[str]
    axis: int
    gain: np.ndarray
    shift: np.ndarray | None = None


@dataclass(eq=False, repr=False)
class Plan:
    """Prints, saves and compares. `quantize(model, plan=plan)` replays it without data."""

    fingerprint: str
    target: str
    recipe: dict[str, Any]
    layers: list[LayerPlan] = field(default_factory=list)
    activations: list[ActivationPlan] = field(default_factory=list)
    constants: list[ConstantPlan] = field(default_factory=list)
    tables: list[TablePlan] = field(default_factory=list)
    rescalings: list[Rescaling] = field(default_factory=list)

    def save(self, path: PathLike) -> None:
        arrays: Arrays = {}
        write_archive(path, KIND, VERSION, _encode(self, arrays), arrays)

    @classmethod
    def load(cls, path: PathLike) -> Plan:
        with read_archive(path, KIND, VERSION) as (content, arrays):
            return cls(**{name: _decode(value, arrays) for name, value in content.items() if name != "record"})

    def to_dict(self) -> dict[str, Any]:
        """The decisions, without the weights, ready for JSON."""
        return {
            "target": self.target,
            "recipe": self.recipe,
            "layers": [
                {
                    "name": p.name,
                    "op": p.kind,
                    "mode": p.mode,
                    "weights": p.grid and str(p.grid.scheme),
                    "reason": p.reason,
                }
                for p in self.layers
            ],
            "activations": [
                {
                    "tensor": p.tensor,
                    "scheme": str(p.grid.scheme),
                    "scale": float(p.grid.scale),
                    "zero_point": int(p.grid.zero_point),
                    "range": p.grid.range,
                    "reason": p.reason,
                }
                for p in self.activations
                if p.grid
            ],
            "tables": [{"name": p.name, "shared_with": p.layer} for p in self.tables],
        }

    def differences(self, other: Plan) -> list[str]:
        """The names of the layers and tensors that the two plans treat differently."""
        ours, theirs = self._digests(), other._digests()
        return list(dict.fromkeys(name for name, _ in sorted(ours ^ theirs)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self.fingerprint == other.fingerprint and not self.differences(other)

    def __repr__(self) -> str:
        modes = ", ".join(f"{count} {mode}" for mode, count in Counter(layer.mode for layer in self.layers).items())
        return f"Plan({self.target}: {modes or 'no layers'})"

    def __str__(self) -> str:
        plain = self.to_dict()
        lines = [
            f"{e['name']} ({e['op']}): {e['mode']}, {e['weights'] or 'float'}; {e['reason']}" for e in plain["layers"]
        ]
        for e in plain["activations"]:
            lines.append(f"{e['tensor']}: {e['scheme']} on [{e['range'][0]:.4g}, {e['range'][1]:.4g}]; {e['reason']}")
        return "\n".join([repr(self), *lines, *(f"{table.name}: gathered as integers" for table in self.tables)])

    def _digests(self) -> set[tuple[str, str]]:
        digests = set()
        for entry in (*self.layers, *self.activations, *self.constants, *self.tables):
            arrays: Arrays = {}
            plain = _encode(entry, arrays) | {"reason": None}
            digest = xxhash.xxh3_64(repr(plain).encode())
            for array in arrays.values():
                digest.update(array.tobytes())
            digests.add((next(iter(vars(entry).values())), digest.hexdigest()))
        return digests


_RECORDS = {
    kind.__name__: kind for kind in (LayerPlan, ActivationPlan, ConstantPlan, TablePlan, Rescaling, Grid, Scheme)
}


def _encode(value: Any, arrays: Arrays) -> Any:
    if isinstance(value, np.ndarray):
        key = str(len(arrays))
        arrays[key] = value.view(np.uint8) if value.dtype.name.startswith("float8") else value
        return {"record": "array", "key": key, "dtype": value.dtype.name}
    if is_dataclass(value):
        return {"record": type(value).__name__} | {
            f.name: _encode(getattr(value, f.name), arrays) for f in fields(value)
        }
    return [_encode(item, arrays) for item in value] if isinstance(value, list) else value


def _decode(value: Any, arrays: Arrays) -> Any:
    if isinstance(value, list):
        return [_decode(item, arrays) for item in value]
    if not isinstance(value, dict) or "record" not in value:
        return value
    if value["record"] == "array":
        return arrays[value["key"]].view(value["dtype"])
    return _RECORDS[value["record"]](
        **{name: _decode(item, arrays) for name, item in value.items() if name != "record"}
    )
