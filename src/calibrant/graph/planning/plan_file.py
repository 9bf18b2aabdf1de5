"""The plan file: records in the archive's JSON header, which refer to its arrays by key.

`_LAYOUT` is the format. Renaming a class or a field changes its right-hand sides, and no file.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from calibrant.core.network.adaptation import Adaptation
from calibrant.core.numerics import Grid, Scheme
from calibrant.core.numerics.transforms import ChannelTransform
from calibrant.graph.planning import plan_v1
from calibrant.graph.planning.entries import (
    ActivationPlan,
    ConstantPlan,
    EdgeTypes,
    IntegerBias,
    LayerPlan,
    Mode,
    Rescaling,
    TablePlan,
)
from calibrant.support.archive import Arrays, archive_version, read_archive, write_archive
from calibrant.support.files import PathLike

KIND = "plan"
VERSION = 4


class _Record(NamedTuple):
    """A class, and the field that each key of the file holds."""

    cls: type
    fields: Mapping[str, str]


def _record(cls: type, *keys: str, **renamed: str) -> _Record:
    """`keys` hold the fields of the same name; `renamed` gives the field for any other key."""
    return _Record(cls, {key: key for key in keys} | renamed)


_LAYOUT = {
    "scheme": _record(Scheme, "dtype", "symmetric", "granularity", "axis", "block_size", "narrow", "reduce_range"),
    "grid": _record(Grid, "scheme", "scale", "zero_point"),
    "transform": _record(ChannelTransform, "gain", "shift"),
    "bias": _record(IntegerBias, "scale", "codes"),
    "layer": _record(
        LayerPlan,
        "name",
        "mode",
        "reason",
        "grid",
        "codes",
        "bias",
        "integer_bias",
        "excluded",
        "exact_input",
        op="kind",
    ),
    "activation": _record(
        ActivationPlan, "tensor", "grid", "consumers", "reason", "transform", "row_floor", "row_magnitudes", "restored"
    ),
    "constant": _record(ConstantPlan, "op", "index", "values", "grid", "codes"),
    "table": _record(TablePlan, "name", "grid", "codes", "layer", "gain"),
    "rescaling": _record(Rescaling, "tensors", "axis", "transform"),
}
_TAGS = {record.cls: tag for tag, record in _LAYOUT.items()}
_SECTIONS = ("fingerprint", "target", "recipe", "layers", "activations", "constants", "tables", "rescalings")


def write(path: PathLike, fields: Mapping[str, Any]) -> None:
    """Save the fields of a `Plan`."""
    arrays: Arrays = {}
    content = {section: _encode(fields[section], arrays) for section in _SECTIONS}
    adaptation = fields["adaptation"]
    content |= {"rewrites": adaptation.rewrites, "input_shapes": adaptation.input_shapes}
    content |= {"input_types": fields["edges"].inputs, "output_types": fields["edges"].outputs}
    write_archive(path, KIND, VERSION, content, arrays)


def read(path: PathLike) -> dict[str, Any]:
    """The fields of a `Plan`, from a file of any version."""
    with read_archive(path, KIND, VERSION) as (content, arrays):
        version = archive_version(path)
        if version == 1:
            return plan_v1.read_fields(content, arrays)
        fields = {section: _decode(content[section], arrays) for section in _SECTIONS}
        if version > 2:  # before it, no model was adapted to its target
            shapes = {name: tuple(shape) for name, shape in content["input_shapes"].items()}
            fields["adaptation"] = Adaptation(tuple(content["rewrites"]), shapes)
        if version > 3:  # before it, the types were given again with each replay
            fields["edges"] = EdgeTypes.of(content["input_types"], content["output_types"])
        return fields


def digest(entry: Any) -> str:
    """Tells entries apart by what they decide, and not by why."""
    arrays: Arrays = {}
    record = _encode(entry, arrays, leave_out=("reason", "excluded"))
    hashed = xxhash.xxh3_64(repr(record).encode())
    for array in arrays.values():
        hashed.update(array.tobytes())
    return hashed.hexdigest()


def _encode(value: Any, arrays: Arrays, leave_out: tuple[str, ...] = ()) -> Any:
    """The value as JSON. Its arrays are added to `arrays`."""
    if isinstance(value, list):
        return [_encode(item, arrays) for item in value]
    if isinstance(value, Mode):
        return {"record": "mode", "name": value.value}
    if isinstance(value, np.ndarray):
        key = str(len(arrays))
        is_numpys_own = value.dtype.isbuiltin == 1  # safetensors lacks most of ml_dtypes' types
        arrays[key] = value if is_numpys_own else value.view(f"u{value.itemsize}")
        return {"record": "array", "key": key, "dtype": value.dtype.name}
    tag = _TAGS.get(type(value))
    if tag is None:
        return value
    fields = _LAYOUT[tag].fields
    encoded = {key: _encode(getattr(value, field), arrays) for key, field in fields.items() if key not in leave_out}
    return {"record": tag, **encoded}


def _decode(value: Any, arrays: Arrays) -> Any:
    if isinstance(value, list):
        return [_decode(item, arrays) for item in value]
    if not isinstance(value, dict) or "record" not in value:
        return value
    if value["record"] == "mode":
        return Mode(value["name"])
    if value["record"] == "array":
        return arrays[value["key"]].view(value["dtype"])
    cls, fields = _LAYOUT[value["record"]]
    return cls(**{field: _decode(value[key], arrays) for key, field in fields.items()})
