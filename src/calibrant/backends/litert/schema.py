"""`Schema`: a FlatBuffers format that a graph is read from and packed into."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from calibrant.backends.litert.graph import Graph
from calibrant.errors import import_extra


def _unchanged(graph: Graph) -> Graph:
    return graph


@dataclass(frozen=True)
class Schema:
    name: str  # what messages call the format
    suffix: str
    identifier: bytes  # bytes 4 to 8 of every file
    version: int  # what the model's field of that name holds
    target: str  # the runtime that such a file is for
    find: Callable[[str], Any]  # a class of the generated code, such as "Model", "ModelT" or "TensorType"
    # The same computation in operators that LiteRT's interpreter has. Tensors keep their names.
    for_interpreter: Callable[[Graph], Graph] = _unchanged


@cache
def numbers_of(schema: Schema, enumeration: str) -> Mapping[str, int]:
    """The members of one of the schema's enumerations or unions."""
    return {name: number for name, number in vars(schema.find(enumeration)).items() if not name.startswith("_")}


@cache
def names_of(schema: Schema, enumeration: str) -> Mapping[int, str]:
    return {number: name for name, number in numbers_of(schema, enumeration).items()}


def _litert_class(name: str) -> Any:
    return getattr(import_extra("ai_edge_litert.schema_py_generated", "litert"), name)


TFLITE = Schema("LiteRT", ".tflite", b"TFL3", version=3, target="litert", find=_litert_class)
