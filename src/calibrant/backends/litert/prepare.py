"""From a graph as it was converted to the one that is observed and quantized. It computes what it did before."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import xxhash

from calibrant.backends.litert.editing import LiteRtEditor
from calibrant.backends.litert.fusing import unfused
from calibrant.backends.litert.graph import FLOAT, Graph, Operator, Options, Subgraph, Tensor
from calibrant.backends.litert.mediapipe import with_builtin_convolutions
from calibrant.backends.litert.sparsity import with_dense_constants

_KEEPING_AXES = 5  # the version of FULLY_CONNECTED that has the option keepNumDims


def prepared(graph: Graph) -> Graph:
    graph = with_builtin_convolutions(_with_float32_constants(with_dense_constants(graph)))
    return unfused(_with_plain_products(graph))


def fingerprint(graph: Graph) -> str:
    """A hash of the operators and constants, which binds statistics and plans to them. Metadata does not count."""
    digest = xxhash.xxh3_128()
    for subgraph in graph.subgraphs:
        digest.update(repr((subgraph.inputs, subgraph.outputs)).encode())
        for operator in subgraph.operators:
            options = operator.options.fields if operator.options else {}
            # A newer schema has more options, which are zero in a file that lacks them.
            chosen = sorted((name, value) for name, value in options.items() if np.isscalar(value) and value)
            digest.update(repr((operator.code, operator.custom_code, operator.inputs, operator.outputs)).encode())
            digest.update(repr(chosen).encode())
    for name, tensor in sorted(graph.tensors.items()):
        if tensor.data is not None:
            digest.update(repr((name, tensor.type, tensor.shape)).encode())
            digest.update(tensor.data.data)
    return digest.hexdigest()


def _with_float32_constants(graph: Graph) -> Graph:
    """A model with float16 weights widens each by a DEQUANTIZE."""
    editor = LiteRtEditor(graph)

    def build(subgraph: Subgraph) -> None:
        for operator in subgraph.operators:
            stored = graph.tensors[operator.inputs[0]] if operator.code == "DEQUANTIZE" else None
            if stored and stored.type == "float16" and stored.is_dense and operator.outputs[0] not in subgraph.outputs:
                widened = Tensor.constant(operator.outputs[0], stored.values().astype(np.float32))
                editor.put(replace(widened, pattern=stored.pattern))
            else:
                editor.append(operator)

    return editor.rebuilt(build)


def _with_plain_products(graph: Graph) -> Graph:
    """Every product with a constant matrix becomes a FULLY_CONNECTED over the last axis of its input."""
    editor = LiteRtEditor(graph)

    def build(subgraph: Subgraph) -> None:
        for operator in subgraph.operators:
            weight = graph.tensors.get(operator.input(1))
            if weight and weight.is_dense and weight.type == FLOAT and len(weight.shape) == 2:
                if operator.code == "BATCH_MATMUL" and not operator.option("adjX"):
                    operator = _as_fully_connected(editor, operator, weight)
                elif operator.code == "FULLY_CONNECTED":
                    operator = _with_rows(editor, operator, weight.shape[1])
            editor.append(operator)

    return editor.rebuilt(build)


def _as_fully_connected(editor: LiteRtEditor, operator: Operator, weight: Tensor) -> Operator:
    name = weight.name if operator.option("adjY") else editor.constant(f"{weight.name}/transposed", weight.values().T)
    options = Options("FullyConnectedOptions", {"keepNumDims": True})
    return Operator(
        operator.name, "FULLY_CONNECTED", (operator.inputs[0], name, ""), operator.outputs, options, _KEEPING_AXES
    )


def _with_rows(editor: LiteRtEditor, operator: Operator, width: int) -> Operator:
    """FULLY_CONNECTED cuts any input into rows of its weight's width. Where that flattens axes, a RESHAPE says so."""
    given = editor.tensors[operator.inputs[0]]
    if given.sizes[-1:] == (width,) or operator.option("keepNumDims"):
        return operator
    rows = replace(
        given.like(editor.fresh(f"{operator.name}/rows"), given.type, given.quantization),
        shape=(max(given.size // width, 1), width),
        free_axes=frozenset([0] if given.free_axes else []),
    )
    shape = editor.constant(f"{rows.name}/shape", np.array([-1, width], np.int32))
    return operator.with_input(0, editor.compute("RESHAPE", [given.name, shape], rows))
