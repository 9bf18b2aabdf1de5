"""Pruned constants, of which a file holds only some values: unpacked to be worked on, and packed again for writing."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from calibrant.backends.litert.editing import LiteRtEditor
from calibrant.backends.litert.graph import DTYPES, Graph, Subgraph, Tensor

_DENSE = 0  # the format of an axis that has all of its indices


def with_dense_constants(graph: Graph) -> Graph:
    """Without DENSIFY. Each constant that was sparse remembers its `pattern`."""
    editor = LiteRtEditor(graph)
    for tensor in graph.tensors.values():
        if tensor.is_sparse:
            editor.put(unpacked(tensor))

    def build(subgraph: Subgraph) -> None:
        for operator in subgraph.operators:
            stored = editor.tensors[operator.inputs[0]] if operator.code == "DENSIFY" else None
            if stored and stored.is_dense and operator.outputs[0] not in subgraph.outputs:
                editor.put(replace(stored, name=operator.outputs[0]))
            else:
                editor.append(operator)

    return editor.rebuilt(build)


def with_sparse_constants(graph: Graph) -> Graph:
    """Each constant that still fits its `pattern` is stored in it, behind a DENSIFY."""
    editor = LiteRtEditor(graph)

    def build(subgraph: Subgraph) -> None:
        dense: dict[str, str] = {}
        for operator in subgraph.operators:
            for name in filter(None, operator.inputs):
                tensor = graph.tensors[name]
                if name not in dense and (packed := _packed(tensor)):
                    result = tensor.like(editor.fresh(f"{name}/dense"), tensor.type, tensor.quantization)
                    dense[name] = editor.compute("DENSIFY", [editor.put(packed)], result)
            editor.append(replace(operator, inputs=tuple(dense.get(name, name) for name in operator.inputs)))

    return editor.rebuilt(build)


def unpacked(tensor: Tensor) -> Tensor:
    assert tensor.data is not None
    pattern = tensor.fields["sparsity"]
    values = np.zeros(tensor.size, DTYPES[tensor.type])
    values[_places(pattern, tensor.shape)] = tensor.data.view(values.dtype)
    return replace(Tensor.constant(tensor.name, values.reshape(tensor.shape), tensor.quantization), pattern=pattern)


def _packed(tensor: Tensor) -> Tensor | None:
    if tensor.pattern is None:
        return None
    values = tensor.values().ravel()
    kept = values[_places(tensor.pattern, tensor.shape)]
    if np.count_nonzero(kept) < np.count_nonzero(values):
        return None
    return replace(tensor, data=kept.view(np.uint8), pattern=None, fields={**tensor.fields, "sparsity": tensor.pattern})


def _places(pattern: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Where in the flat dense tensor each stored value belongs.

    The pattern is a tree with one level for each axis, and then one for each axis of a block. A level either has all
    of its indices below each node, or lists them as a CSR matrix does.
    """
    strides = [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    levels = dict(zip(pattern.traversalOrder, pattern.dimMetadata, strict=True))
    for block_axis, axis in enumerate([] if pattern.blockMap is None else pattern.blockMap, len(shape)):
        strides.append(strides[axis])
        strides[axis] *= levels[block_axis].denseSize

    size = int(np.prod(shape))
    places = np.zeros(1, np.int64)
    for axis, level in levels.items():
        if level.format == _DENSE:
            if not 0 < len(places) * level.denseSize <= size:
                raise ValueError("a sparse tensor has more values than its shape")
            places = (places[:, None] + strides[axis] * np.arange(level.denseSize)).ravel()
        else:
            segments = np.asarray(level.arraySegments.values, np.int64)
            indices = np.asarray(level.arrayIndices.values, np.int64)
            if segments[0] != 0 or segments[-1] != len(indices) or (np.diff(segments) < 0).any():
                raise ValueError("the segments of a sparse tensor do not fit its indices")
            places = np.repeat(places, np.diff(segments)) + strides[axis] * indices
    return places
