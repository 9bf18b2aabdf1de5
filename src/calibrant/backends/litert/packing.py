"""From a `Graph` to the bytes of a file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
import xxhash

from calibrant.backends.litert.graph import Fields, Graph, Operator, Quantization, SignatureDef, Subgraph, Tensor
from calibrant.backends.litert.reading import OPTION_UNIONS
from calibrant.backends.litert.schema import Schema, numbers_of
from calibrant.errors import CalibrantError

_ALIGNMENT = 16  # bytes; the schema asks for it, and kernels read constants in place
_LARGEST_OLD_CODE = 127  # the field that old runtimes read an operator's code from has one byte


def pack(graph: Graph, schema: Schema) -> bytes:
    """Tensors that nothing uses are left out, and equal constants share a buffer."""
    model = _Packer(schema.to_file(graph), schema).model()
    builder = _SharingBuilder()
    try:
        builder.Finish(model.Pack(builder), file_identifier=schema.identifier)
    except flatbuffers.builder.BuilderSizeError as error:
        raise CalibrantError("The model grows beyond 2 GiB, the limit of a FlatBuffer. Split it up.") from error
    return bytes(builder.Output())


class _SharingBuilder(flatbuffers.Builder):
    """Stores equal vectors of zero points once. Each channel of a weight and of its bias has one of eight bytes."""

    def __init__(self) -> None:
        super().__init__()
        self._zero_points: dict[bytes, int] = {}

    def CreateNumpyVector(self, x: np.ndarray) -> int:
        if x.dtype != np.int64:
            return super().CreateNumpyVector(x)
        key = x.tobytes()
        if key not in self._zero_points:
            self._zero_points[key] = super().CreateNumpyVector(x)
        return self._zero_points[key]


@dataclass(frozen=True)
class _AlignedBuffer:
    """Stands in for the object API's buffer, which does not align its bytes."""

    table: Any

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(_ALIGNMENT, self.table.data.size)
        return self.table.Pack(builder)


class _Packer:
    def __init__(self, graph: Graph, schema: Schema) -> None:
        self._graph = graph
        self._schema = schema
        self._buffers: list[Any] = [self._table("Buffer", {})]  # the first stands for none
        self._buffer_numbers: dict[bytes, int] = {}
        self._code_numbers: dict[tuple[str, bytes | None, int], int] = {}

    def model(self) -> Any:
        graph = self._graph
        subgraphs = [self._subgraph(subgraph) for subgraph in graph.subgraphs]
        metadata = [
            self._table("Metadata", {"name": name, "buffer": self._buffer(np.frombuffer(content, np.uint8))})
            for name, content in graph.metadata.items()
        ]
        fields = {
            "version": self._schema.version,
            "subgraphs": subgraphs,
            "operatorCodes": [self._code(*key) for key in self._code_numbers],
            "buffers": self._buffers,
            "metadata": metadata or None,
            "signatureDefs": [self._signature(signature) for signature in graph.signatures] or None,
        }
        return self._table("Model", {**graph.fields, **fields})

    def _subgraph(self, subgraph: Subgraph) -> Any:
        numbers = subgraph.tensor_numbers
        fields = {
            "tensors": [self._tensor(self._graph.tensors[name]) for name in numbers],
            "inputs": _numbered(subgraph.inputs, numbers),
            "outputs": _numbered(subgraph.outputs, numbers),
            "operators": [self._operator(operator, numbers) for operator in subgraph.operators],
        }
        return self._table("SubGraph", {**subgraph.fields, **fields})

    def _tensor(self, tensor: Tensor) -> Any:
        declared = [-1 if size is None else size for size in tensor.sizes]
        fields = {
            "name": tensor.name.encode() if tensor.stored_name is None else tensor.stored_name,
            "type": self._number("TensorType", tensor.type.upper()),
            "shape": np.array(tensor.shape, np.int32),
            "shapeSignature": np.array(declared, np.int32) if tensor.free_axes else None,
            "buffer": 0 if tensor.data is None else self._buffer(tensor.data),
            "quantization": tensor.quantization and self._quantization(tensor.quantization),
        }
        return self._table("Tensor", {**tensor.fields, **fields})

    def _quantization(self, quantization: Quantization) -> Any:
        fields = dict(quantization.fields)
        if quantization.scale.size:
            fields["scale"] = quantization.scale
            fields["zeroPoint"] = quantization.zero_point
            fields["quantizedDimension"] = quantization.axis
        return self._table("QuantizationParameters", fields)

    def _buffer(self, data: np.ndarray) -> int:
        digest = xxhash.xxh3_128_digest(data.data)
        if digest not in self._buffer_numbers:
            self._buffer_numbers[digest] = len(self._buffers)
            self._buffers.append(_AlignedBuffer(self._table("Buffer", {"data": data})))
        return self._buffer_numbers[digest]

    def _operator(self, operator: Operator, numbers: Mapping[str, int]) -> Any:
        key = operator.code, operator.custom_code, operator.version
        fields = {
            "opcodeIndex": self._code_numbers.setdefault(key, len(self._code_numbers)),
            "inputs": _numbered(operator.inputs, numbers),
            "outputs": _numbered(operator.outputs, numbers),
            "intermediates": _numbered(operator.intermediates, numbers) if operator.intermediates else None,
        }
        self._number("BuiltinOperator", operator.code)
        if options := operator.options:
            is_in_first = options.table in numbers_of(self._schema, "BuiltinOptions")
            field = "builtinOptions" if is_in_first else "builtinOptions2"
            fields[f"{field}Type"] = self._number(OPTION_UNIONS[field], options.table)
            fields[field] = self._table(options.table, options.fields)
        return self._table("Operator", {**operator.fields, **fields})

    def _code(self, code: str, custom_code: bytes | None, version: int) -> Any:
        number = self._number("BuiltinOperator", code)
        fields = {
            "builtinCode": number,
            "deprecatedBuiltinCode": min(number, _LARGEST_OLD_CODE),
            "customCode": custom_code,
            "version": version,
        }
        return self._table("OperatorCode", fields)

    def _signature(self, signature: SignatureDef) -> Any:
        numbers = self._graph.subgraphs[signature.subgraph].tensor_numbers

        def entries(tensors: Mapping[bytes, str]) -> list[Any]:
            return [self._table("TensorMap", {"name": key, "tensorIndex": numbers[tensors[key]]}) for key in tensors]

        fields = {
            "signatureKey": signature.key,
            "subgraphIndex": signature.subgraph,
            "inputs": entries(signature.inputs),
            "outputs": entries(signature.outputs),
        }
        return self._table("SignatureDef", fields)

    def _table(self, name: str, fields: Fields) -> Any:
        table = self._schema.find(f"{name}T")()
        vars(table).update(fields)
        return table

    def _number(self, enumeration: str, name: str) -> int:
        number = numbers_of(self._schema, enumeration).get(name)
        if number is None:
            raise CalibrantError(f"The model needs {name}, which {self._schema.name} lacks. Convert it without that.")
        return number


def _numbered(names: Iterable[str], numbers: Mapping[str, int]) -> np.ndarray:
    return np.array([numbers[name] if name else -1 for name in names], np.int32)
