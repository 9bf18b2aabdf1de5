"""`Graph`: a model file as frozen records that belong to no schema. Operators, types and tensors go by name."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from calibrant.core.numerics import FORMATS, Grid, Scheme

FLOAT = "float32"

# The types whose elements are stored one after another in whole bytes.
DTYPES: Mapping[str, np.dtype] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    **{name: np.dtype(name) for name in ("bool", "complex64", "complex128", "float16", "float32", "float64")},
    **{f"{sign}int{bits}": np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
}

Fields = Mapping[str, Any]
"""Those fields of one of the schema's tables that Calibrant only carries along, by their names in its object API."""


@dataclass(frozen=True, eq=False)
class Quantization:
    """One scale and zero point, or one for each index along `axis`."""

    scale: np.ndarray  # a vector of float32, which is empty if only a range is recorded
    zero_point: np.ndarray  # a vector of int64
    axis: int = 0
    fields: Fields = field(default_factory=dict)  # such as "min" and "max"

    @classmethod
    def of(cls, grid: Grid, axis: int = 0) -> Quantization:
        scale = np.asarray(grid.scale, np.float32).ravel()
        return cls(scale, np.asarray(grid.zero_point, np.int64).ravel(), axis if scale.size > 1 else 0)

    @property
    def key(self) -> tuple[bytes, bytes, int]:
        """Equal for equal parameters."""
        return self.scale.tobytes(), self.zero_point.tobytes(), self.axis


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str  # unique in the graph; an input or output has the name that its signature gives it
    type: str  # the schema's name for it, in lower case
    shape: tuple[int, ...]
    free_axes: frozenset[int] = frozenset()  # whose size in `shape` is only an example
    data: np.ndarray | None = None  # a constant's bytes
    quantization: Quantization | None = None
    stored_name: bytes | None = None  # where the file has another; programs look inputs and outputs up by it
    fields: Fields = field(default_factory=dict)
    pattern: Any = None  # of a constant that the file holds sparse: the schema's table of where its values lie

    @classmethod
    def constant(cls, name: str, values: np.ndarray, quantization: Quantization | None = None) -> Tensor:
        data = np.frombuffer(values.tobytes(), np.uint8)
        return cls(name, values.dtype.name, values.shape, data=data, quantization=quantization)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sizes(self) -> tuple[int | None, ...]:
        """The shape, with None for a free size."""
        return tuple(None if axis in self.free_axes else size for axis, size in enumerate(self.shape))

    @property
    def is_variable(self) -> bool:
        """Whether it holds a state from one call to the next, as that of an LSTM."""
        return bool(self.fields.get("isVariable"))

    @property
    def is_dense(self) -> bool:
        """Whether it is a constant that `values` can read."""
        is_plain = self.fields.get("sparsity") is None and not self.fields.get("compressionType")
        return self.data is not None and is_plain and (self.type in DTYPES or self.type in ("int4", "uint4"))

    @property
    def is_sparse(self) -> bool:
        """Whether it is a constant of numbers, of which only some are stored."""
        return self.data is not None and self.fields.get("sparsity") is not None and self.type in DTYPES

    @property
    def grid(self) -> Grid | None:
        """The tensor's grid, if it has one scale and a number format that Calibrant knows."""
        quantization = self.quantization
        if quantization is None or quantization.scale.size != 1 or self.type not in FORMATS:
            return None
        zero_point = np.asarray(quantization.zero_point[0], np.int32)
        return Grid(Scheme(self.type), quantization.scale.reshape(()), zero_point)

    @property
    def is_quantized_activation(self) -> bool:
        return self.data is None and self.grid is not None

    def values(self) -> np.ndarray:
        """A dense constant's numbers. Of any other, its bytes."""
        assert self.data is not None
        if not self.is_dense:
            return self.data
        if self.type in DTYPES:
            return self.data.view(DTYPES[self.type]).reshape(self.shape)
        nibbles = np.stack([self.data & 15, self.data >> 4], axis=1).ravel()[: self.size]
        return nibbles.view(getattr(ml_dtypes, self.type)).reshape(self.shape)

    def like(self, name: str, dtype: str = FLOAT, quantization: Quantization | None = None) -> Tensor:
        """An activation of the same shape."""
        fields = {"hasRank": self.fields.get("hasRank", False)}
        return Tensor(name, dtype, self.shape, self.free_axes, quantization=quantization, fields=fields)


@dataclass(frozen=True, eq=False)
class Options:
    """An operator's settings."""

    table: str  # the name of their table in the schema, such as "Conv2DOptions"
    fields: Fields = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Operator:
    name: str  # unique in the graph; as read from a file, that of its first output
    code: str  # such as "CONV_2D"
    inputs: tuple[str, ...]  # "" for one that is left out
    outputs: tuple[str, ...]
    options: Options | None = None
    version: int = 1
    custom_code: bytes | None = None
    intermediates: tuple[str, ...] = ()
    fields: Fields = field(default_factory=dict)
    was_fused: bool = False  # an activation function that the file has as an option of the operator before it

    def input(self, position: int) -> str:
        """The name of an input, or "" if it is left out."""
        return self.inputs[position] if position < len(self.inputs) else ""

    def option(self, name: str, default: Any = 0) -> Any:
        return self.options.fields.get(name, default) if self.options else default

    def with_options(self, **changes: Any) -> Operator:
        assert self.options
        return replace(self, options=Options(self.options.table, {**self.options.fields, **changes}))

    def with_input(self, position: int, name: str) -> Operator:
        inputs = [*self.inputs, *[""] * (position + 1 - len(self.inputs))]
        inputs[position] = name
        return replace(self, inputs=tuple(inputs))

    @property
    def callees(self) -> list[int]:
        """The numbers of the subgraphs that it runs."""
        fields = self.options.fields if self.options else {}
        numbers = [value for name, value in fields.items() if "subgraph" in name.lower() and value is not None]
        return [int(number) for value in numbers for number in np.ravel(value)]


@dataclass(frozen=True, eq=False)
class Subgraph:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    operators: tuple[Operator, ...]  # in running order
    fields: Fields = field(default_factory=dict)

    @cached_property
    def tensor_numbers(self) -> Mapping[str, int]:
        """The tensors in use, and the numbers that they get when the graph is packed."""
        names = [*self.inputs]
        for operator in self.operators:
            names += [*operator.inputs, *operator.intermediates, *operator.outputs]
        used = dict.fromkeys(name for name in (*names, *self.outputs) if name)
        return {name: number for number, name in enumerate(used)}


@dataclass(frozen=True, eq=False)
class SignatureDef:
    """An entry point. Its inputs and outputs map its own names to those of tensors."""

    key: bytes | None
    subgraph: int
    inputs: Mapping[bytes, str]
    outputs: Mapping[bytes, str]


@dataclass(frozen=True, eq=False)
class Graph:
    """The first subgraph is the main one. Subgraphs share only constants."""

    tensors: Mapping[str, Tensor]
    subgraphs: tuple[Subgraph, ...]
    signatures: tuple[SignatureDef, ...] = ()
    metadata: Mapping[bytes, bytes] = field(default_factory=dict)
    fields: Fields = field(default_factory=dict)

    @property
    def main(self) -> Subgraph:
        return self.subgraphs[0]

    @property
    def operators(self) -> Iterator[Operator]:
        """The operators of all subgraphs."""
        for subgraph in self.subgraphs:
            yield from subgraph.operators

    def starting_at(self, subgraph: Subgraph) -> Graph:
        """The graph with another main subgraph, and no signatures."""
        return replace(self, subgraphs=(subgraph, *self.subgraphs[1:]), signatures=())


class Names:
    """Hands out names that are not in use."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._repeats = dict.fromkeys(taken, 0)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._repeats:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self._repeats[name] = 0
        return name
