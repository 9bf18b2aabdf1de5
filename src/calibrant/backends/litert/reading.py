"""From the bytes of a file to a `Graph`."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from calibrant.backends.litert.graph import (
    Fields,
    Graph,
    Names,
    Operator,
    Options,
    Quantization,
    SignatureDef,
    Subgraph,
    Tensor,
)
from calibrant.backends.litert.limits import check_counts, check_graph
from calibrant.backends.litert.schema import Schema, names_of
from calibrant.backends.litert.signatures import as_text
from calibrant.errors import CalibrantError

# An operator's options lie in one of two unions, since the first became full. By the field that holds them.
OPTION_UNIONS = {"builtinOptions": "BuiltinOptions", "builtinOptions2": "BuiltinOptions2"}


@contextmanager
def refusing_damage(name: str, schema: Schema) -> Iterator[None]:
    """Turn whatever a malformed model raises into an error that names the file."""
    try:
        yield
    except CalibrantError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error) as error:
        raise CalibrantError(
            f"{name} is damaged, truncated or not a {schema.name} model ({error}). Download or convert it again."
        ) from error


def read(content: bytes, schema: Schema, name: str) -> Graph:
    """The graph in a file's bytes, which its constants are views of. `name` is what errors call the file."""
    with refusing_damage(name, schema):
        if content[4:8] != schema.identifier:
            raise ValueError(f"it lacks the mark {schema.identifier.decode()}")
        root = schema.find("Model").GetRootAs(content, 0)
        check_counts(root, len(content))
        graph = _Reader(schema.find("ModelT").InitFromObj(root), content, schema, name).graph()
        check_graph(graph)
        return schema.from_file(graph)


class _Reader:
    def __init__(self, model: Any, content: bytes, schema: Schema, name: str) -> None:
        self._model = model
        self._content = content
        self._schema = schema
        self._name = name
        self._tensor_names = Names([""])
        self._operator_names = Names()
        self._tensors: dict[str, Tensor] = {}
        self._shared: dict[object, str] = {}  # the names of constants, by their buffer, type and shape

    def graph(self) -> Graph:
        model = self._model
        if getattr(model, "externalBuffers", None):
            raise CalibrantError(f"{self._name} keeps its weights in other files. Convert it with its weights inside.")
        definitions = _listed(model.signatureDefs)
        given_names: list[dict[int, str]] = [{} for _ in _listed(model.subgraphs)]
        for definition in definitions:
            for entry in (*_listed(definition.inputs), *_listed(definition.outputs)):
                given_names[definition.subgraphIndex].setdefault(entry.tensorIndex, as_text(entry.name))
        names = [self._read_tensors(*pair) for pair in zip(_listed(model.subgraphs), given_names, strict=True)]
        subgraphs = tuple(self._subgraph(*pair) for pair in zip(_listed(model.subgraphs), names, strict=True))
        return Graph(
            tensors=self._tensors,
            subgraphs=subgraphs,
            signatures=tuple(_signature(definition, names, subgraphs) for definition in definitions),
            metadata={entry.name or b"": self._buffer(entry.buffer).tobytes() for entry in _listed(model.metadata)},
            fields={"description": model.description},
        )

    def _read_tensors(self, subgraph: Any, given_names: Mapping[int, str]) -> dict[int, str]:
        """The names of the subgraph's tensors, by number. Its inputs and outputs have the first choice."""
        tensors = dict(enumerate(_listed(subgraph.tensors)))
        at_the_edge = dict.fromkeys([*_listed(subgraph.inputs), *_listed(subgraph.outputs)])
        names = {-1: ""}
        for number in {**at_the_edge, **tensors}:
            stored = tensors[number]
            tensor = self._tensor(stored)
            wanted = as_text(stored.name) or f"tensor_{number}"
            if number in at_the_edge:
                wanted = given_names.get(number) or _as_in_float_model(wanted, tensor)
                tensor = replace(tensor, stored_name=stored.name or b"")
            elif tensor.is_dense and tensor.quantization is None and not tensor.is_variable:
                key = stored.buffer, tensor.type, tensor.shape
                if key not in self._shared:
                    self._shared[key] = self._add(tensor, wanted)
                names[number] = self._shared[key]
                continue
            names[number] = self._add(tensor, wanted)
        return names

    def _add(self, tensor: Tensor, wanted: str) -> str:
        name = self._tensor_names.fresh(wanted)
        self._tensors[name] = replace(tensor, name=name)
        return name

    def _tensor(self, stored: Any) -> Tensor:
        shape = tuple(_listed(stored.shape))
        declared = _listed(stored.shapeSignature)[: len(shape)]
        data = self._buffer(stored.buffer) if stored.buffer else np.zeros(0, np.uint8)
        return Tensor(
            name="",
            type=self._known("TensorType", stored.type).lower(),
            shape=shape,
            free_axes=frozenset(axis for axis, size in enumerate(declared) if size < 0),
            data=data if data.size else None,
            quantization=_quantization(stored.quantization),
            fields=_other_fields(stored, "shape", "shapeSignature", "type", "buffer", "name", "quantization"),
        )

    def _buffer(self, number: int) -> np.ndarray:
        buffer = self._model.buffers[number]
        if buffer.offset > 1:  # it lies behind the FlatBuffer
            return np.frombuffer(self._content, np.uint8, buffer.size, buffer.offset)
        return np.zeros(0, np.uint8) if buffer.data is None else buffer.data

    def _subgraph(self, subgraph: Any, names: Mapping[int, str]) -> Subgraph:
        return Subgraph(
            inputs=_named(subgraph.inputs, names),
            outputs=_named(subgraph.outputs, names),
            operators=tuple(self._operator(operator, names) for operator in _listed(subgraph.operators)),
            fields=_other_fields(subgraph, "tensors", "inputs", "outputs", "operators"),
        )

    def _operator(self, stored: Any, names: Mapping[int, str]) -> Operator:
        entry = self._model.operatorCodes[stored.opcodeIndex]
        # Old files have only the field of one byte, and newer ones have 127 there for larger numbers.
        code = self._known("BuiltinOperator", entry.builtinCode or entry.deprecatedBuiltinCode)
        outputs = _named(stored.outputs, names)
        custom_options = stored.customOptions
        if stored.largeCustomOptionsOffset > 1:
            size = stored.largeCustomOptionsSize
            custom_options = np.frombuffer(self._content, np.uint8, size, stored.largeCustomOptionsOffset)
        return Operator(
            name=self._operator_names.fresh(next(filter(None, outputs), code)),
            code=code,
            inputs=_named(stored.inputs, names),
            outputs=outputs,
            options=self._options(stored),
            version=entry.version,
            custom_code=entry.customCode,
            intermediates=_named(stored.intermediates, names),
            fields={
                "customOptions": custom_options,
                "customOptionsFormat": stored.customOptionsFormat,
                "mutatingVariableInputs": stored.mutatingVariableInputs,
                "debugMetadataIndex": stored.debugMetadataIndex,
            },
        )

    def _options(self, operator: Any) -> Options | None:
        for field, union in OPTION_UNIONS.items():
            if number := getattr(operator, f"{field}Type"):
                table = getattr(operator, field)
                return Options(self._known(union, number), {} if table is None else vars(table))
        return None

    def _known(self, enumeration: str, number: int) -> str:
        name = names_of(self._schema, enumeration).get(number)
        if name is None:
            raise CalibrantError(
                f"{self._name} has the {enumeration} {number}, which the installed schema of {self._schema.name} "
                "lacks. The file is damaged or newer: download it again, or upgrade that package."
            )
        return name


def _signature(definition: Any, names: Sequence[Mapping[int, str]], subgraphs: Sequence[Subgraph]) -> SignatureDef:
    number = definition.subgraphIndex
    inputs = {entry.name or b"": names[number][entry.tensorIndex] for entry in _listed(definition.inputs)}
    outputs = {entry.name or b"": names[number][entry.tensorIndex] for entry in _listed(definition.outputs)}
    subgraph = subgraphs[number]
    if not (set(inputs.values()) <= set(subgraph.inputs) and set(outputs.values()) <= set(subgraph.outputs)):
        raise ValueError("a signature names a tensor that is no input or output")
    return SignatureDef(definition.signatureKey, number, inputs, outputs)


def _quantization(stored: Any) -> Quantization | None:
    if stored is None:
        return None
    fields = _other_fields(stored, "scale", "zeroPoint", "quantizedDimension")
    scale = np.zeros(0, np.float32) if stored.scale is None else stored.scale
    if not scale.size and not _listed(stored.min) and not stored.detailsType:
        return None
    zero_point = np.zeros(0, np.int64) if stored.zeroPoint is None else stored.zeroPoint
    return Quantization(scale, zero_point, stored.quantizedDimension, fields)


def _as_in_float_model(name: str, tensor: Tensor) -> str:
    """LiteRT's converter adds the type to the name of an input or output that it makes integer."""
    stem = name.removesuffix(f"_{tensor.type}")
    return stem if tensor.grid and stem else name


def _other_fields(table: Any, *left_out: str) -> Fields:
    return {name: value for name, value in vars(table).items() if name not in left_out}


def _named(numbers: Any, names: Mapping[int, str]) -> tuple[str, ...]:
    return tuple(names[number] for number in _listed(numbers))


def _listed(vector: Any) -> list[Any]:
    """The object API gives None for a missing vector, and an array for one of numbers."""
    if vector is None:
        return []
    return vector.tolist() if isinstance(vector, np.ndarray) else vector
