"""`Schema`: a FlatBuffers format that a graph is read from and packed into."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from calibrant.backends.litert.circle import conventions
from calibrant.backends.litert.circle.operators import in_litert_operators
from calibrant.backends.litert.circle.simulation import simulated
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
    # Between the graph as it is stored and as it is worked on, where the format has conventions of its own.
    from_file: Callable[[Graph], Graph] = _unchanged
    to_file: Callable[[Graph], Graph] = _unchanged


@cache
def numbers_of(schema: Schema, enumeration: str) -> Mapping[str, int]:
    """The members of one of the schema's enumerations or unions."""
    return {name: number for name, number in vars(schema.find(enumeration)).items() if not name.startswith("_")}


@cache
def names_of(schema: Schema, enumeration: str) -> Mapping[int, str]:
    return {number: name for name, number in numbers_of(schema, enumeration).items()}


def _litert_class(name: str) -> Any:
    return getattr(import_extra("ai_edge_litert.schema_py_generated", "litert"), name)


def _circle_class(name: str) -> Any:
    """Each table has a module of its own, which also holds its class of the object API."""
    modules = import_extra("circle_schema", "circle").circle
    return getattr(getattr(modules, name.removesuffix("T")), name)


TFLITE = Schema(
    "LiteRT", ".tflite", b"TFL3", version=3, target="litert", find=_litert_class, to_file=in_litert_operators
)
CIRCLE = Schema(
    "Circle",
    ".circle",
    b"CIR0",
    version=0,
    target="circle",
    find=_circle_class,
    for_interpreter=simulated,
    from_file=conventions.from_file,
    to_file=conventions.to_file,
)
SCHEMAS = (TFLITE, CIRCLE)
