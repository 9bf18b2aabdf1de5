"""What a file must satisfy before it is unpacked, and a graph before it is used. Breaches raise ValueError."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from calibrant.backends.litert.graph import DTYPES, Graph, Subgraph, Tensor

MAX_FILE_BYTES = 2 << 30  # FlatBuffers' own limit
MAX_TENSOR_BYTES = 2 << 30
MAX_RECORDS = 500_000  # tensors, operators, buffers and the like, together
MAX_RANK = 16
MAX_NESTING = 32  # of subgraphs that call each other


def check_counts(root: Any, file_bytes: int) -> None:
    """Refuse a file that unfolds into far more than it holds. `root` is the schema's lazy view of the model.

    Any number of a FlatBuffer's references may lead to the same table, string or vector.
    """
    records = 0
    room = 2 * file_bytes + (1 << 20)  # equal strings and vectors may be stored once
    for count, size in _contents(root):
        records += count
        room -= size
        if records > MAX_RECORDS:
            raise ValueError(f"it has more than the limit of {MAX_RECORDS} tensors, operators and buffers")
        if room < 0:
            raise ValueError("its records claim more than the file holds")


def _contents(root: Any) -> Iterator[tuple[int, int]]:
    """The numbers of records, each before they are visited, and the bytes that unpacking them copies."""
    yield root.BuffersLength() + root.SubgraphsLength() + root.OperatorCodesLength(), 0
    yield root.MetadataLength() + root.SignatureDefsLength(), 0
    for code in map(root.OperatorCodes, range(root.OperatorCodesLength())):
        yield 0, len(code.CustomCode() or b"")
    for entry in map(root.Metadata, range(root.MetadataLength())):
        yield 0, len(entry.Name() or b"") + root.Buffers(entry.Buffer()).DataLength()
    for signature in map(root.SignatureDefs, range(root.SignatureDefsLength())):
        yield signature.InputsLength() + signature.OutputsLength(), len(signature.SignatureKey() or b"")
        inputs = map(signature.Inputs, range(signature.InputsLength()))
        outputs = map(signature.Outputs, range(signature.OutputsLength()))
        for entry in (*inputs, *outputs):
            yield 0, len(entry.Name() or b"")
    for subgraph in map(root.Subgraphs, range(root.SubgraphsLength())):
        yield subgraph.TensorsLength() + subgraph.OperatorsLength(), len(subgraph.Name() or b"")
        yield 0, subgraph.InputsLength() + subgraph.OutputsLength()
        for tensor in map(subgraph.Tensors, range(subgraph.TensorsLength())):
            sparsity = tensor.Sparsity()
            nested = tensor.VariantTensorsLength() + (sparsity.DimMetadataLength() if sparsity else 0)
            yield nested, len(tensor.Name() or b"") + tensor.ShapeLength() + tensor.ShapeSignatureLength()
        for operator in map(subgraph.Operators, range(subgraph.OperatorsLength())):
            yield 0, operator.InputsLength() + operator.OutputsLength() + operator.IntermediatesLength()


def check_graph(graph: Graph) -> None:
    if not graph.subgraphs or not graph.main.outputs:
        raise ValueError("it has no outputs")
    for tensor in graph.tensors.values():
        _check_tensor(tensor)
    for subgraph in graph.subgraphs:
        _check_order(graph, subgraph)
    _check_calls(graph)


def _check_tensor(tensor: Tensor) -> None:
    if len(tensor.shape) > MAX_RANK:
        raise ValueError(f"{tensor.name!r} has more than the limit of {MAX_RANK} axes")
    size = tensor.size * DTYPES[tensor.type].itemsize if tensor.type in DTYPES else (tensor.size + 1) // 2
    if min(tensor.shape, default=0) < 0 or size > MAX_TENSOR_BYTES:
        raise ValueError(f"{tensor.name!r} has the shape {tensor.shape}; the limit is {MAX_TENSOR_BYTES >> 30} GiB")
    if tensor.data is not None and tensor.is_dense and tensor.data.size != size:
        raise ValueError(f"{tensor.name!r} holds {tensor.data.size} bytes, and its shape needs {size}")
    quantization = tensor.quantization
    if quantization and quantization.scale.size and not quantization.zero_point.size:
        raise ValueError(f"{tensor.name!r} has a scale and no zero point")


def _check_order(graph: Graph, subgraph: Subgraph) -> None:
    """Every tensor is written once at most, and before it is read. So the graph has no cycle."""
    if any(graph.tensors[name].data is not None for name in subgraph.inputs):
        raise ValueError("one of its inputs is a constant")
    seen = set(subgraph.inputs)
    for operator in subgraph.operators:
        seen.update(operator.inputs)
        for name in filter(None, operator.outputs):
            if name in seen or graph.tensors[name].data is not None:
                raise ValueError(f"{name!r} is computed twice, or after it is used")
            seen.add(name)


def _check_calls(graph: Graph) -> None:
    callees = [{number for op in subgraph.operators for number in op.callees} for subgraph in graph.subgraphs]
    if not all(0 < number < len(callees) for numbers in callees for number in numbers):
        raise ValueError("an operator calls a subgraph that is missing")
    running = set(range(len(callees)))
    for _ in range(MAX_NESTING + 1):
        running = {number for caller in running for number in callees[caller]}
    if running:
        raise ValueError(f"its subgraphs call each other more than the limit of {MAX_NESTING} levels deep")
