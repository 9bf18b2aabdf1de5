"""What the makers of a .tflite file noted in it: TFLite's metadata on its inputs, and Ultralytics' attached keys.

The first is a FlatBuffer of its own (metadata_schema.fbs in TFLite Support and MediaPipe). Only a few fields are
needed, so they are read by their numbers.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

from calibrant.data.declared import Declared

_KEY = b"TFLITE_METADATA"
_SUBGRAPHS = 3  # of ModelMetadata
_INPUTS = 2  # of SubGraphMetadata
_CONTENT, _PROCESS_UNITS = 3, 4  # of TensorMetadata
_KIND, _VALUE = 0, 1  # of the unions in Content and ProcessUnit
_NORMALIZATION = 1  # a kind of ProcessUnit, with a mean and a std
_AUDIO = 4  # a kind of Content, with the sample rate first
_MOST_ENTRIES = 1024
# What a damaged buffer raises.
_UNREADABLE = (struct.error, IndexError, TypeError, ValueError)


def attached_keys(attached: Mapping[str, bytes]) -> dict[str, str]:
    """Ultralytics' metadata.json, with texts for values as in its ONNX files. Empty if there is none."""
    try:
        document = json.loads(attached.get("metadata.json", b"{}"))
    except (ValueError, RecursionError):
        return {}  # another tool's file
    if not isinstance(document, dict):
        return {}
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in document.items()}


def with_input_metadata(declared: Declared, metadata: Mapping[bytes, bytes], index: int) -> Declared:
    """Adds what TFLite's metadata says of the input at this index. Damaged metadata says nothing."""
    content = metadata.get(_KEY)
    if not content:
        return declared
    try:
        model = Table(content, int.from_bytes(content[:4], "little"))
        tensor = _tables(_tables(model, _SUBGRAPHS)[0], _INPUTS)[index]
        for unit in _tables(tensor, _PROCESS_UNITS):
            if _kind(unit) == _NORMALIZATION and (options := _table(unit, _VALUE)):
                declared = replace(declared, mean=_floats(options, 0), std=_floats(options, 1))
        described = _table(tensor, _CONTENT)
        if described and _kind(described) == _AUDIO and (audio := _table(described, _VALUE)):
            declared = replace(declared, sample_rate=audio.GetSlot(_slot(0), 0, number_types.Uint32Flags) or None)
    except _UNREADABLE:
        pass
    return declared


def _slot(field: int) -> int:
    """Where a field's offset is in its table's index."""
    return 4 + 2 * field


def _kind(union: Table) -> int:
    return union.GetSlot(_slot(_KIND), 0, number_types.Uint8Flags)


def _table(table: Table, field: int) -> Table | None:
    offset = table.Offset(_slot(field))
    return Table(table.Bytes, table.Indirect(table.Pos + offset)) if offset else None


def _tables(table: Table, field: int) -> list[Table]:
    offset = table.Offset(_slot(field))
    count = min(table.VectorLen(offset), _MOST_ENTRIES) if offset else 0
    return [Table(table.Bytes, table.Indirect(table.Vector(offset) + 4 * index)) for index in range(count)]


def _floats(table: Table, field: int) -> tuple[float, ...]:
    offset = table.Offset(_slot(field))
    values = table.GetVectorAsNumpy(number_types.Float32Flags, offset) if offset else np.zeros(0)
    return tuple(values.tolist()) if np.isfinite(values).all() else ()
