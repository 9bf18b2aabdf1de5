"""Runs a quantized Circle model on LiteRT's interpreter, which has no kernels for ONE's uint8 and int16 weights.

Each operator computes in float, on the values that its inputs' codes stand for, and its outputs are rounded to their
grids. An integer kernel differs from that only by the rounding of its fixed-point multiplier.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from calibrant.backends.litert.circle.operators import in_litert_operators
from calibrant.backends.litert.editing import LiteRtEditor
from calibrant.backends.litert.fusing import unfused
from calibrant.backends.litert.graph import FLOAT, Graph, Operator, Subgraph, Tensor
from calibrant.errors import CalibrantError


def simulated(graph: Graph) -> Graph:
    """A graph that LiteRT can run. Every activation keeps its name, its type and its grid."""
    for tensor in graph.tensors.values():
        if tensor.fields.get("compressionType"):
            raise CalibrantError(f"The constant {tensor.name!r} is compressed. Give the model before that step.")
    editor = LiteRtEditor(graph)
    in_float = editor.rebuilt(lambda subgraph: _Simulator(editor, subgraph).write())
    return in_litert_operators(unfused(in_float))


def dequantized(constant: Tensor) -> np.ndarray:
    """The floats that a constant's codes stand for."""
    quantization = constant.quantization
    assert quantization
    shape = [-1 if axis == quantization.axis else 1 for axis in range(len(constant.shape))]
    if quantization.scale.size == 1:
        shape = []
    steps = constant.values().astype(np.int64) - quantization.zero_point.reshape(shape)
    return np.asarray(steps.astype(np.float32) * quantization.scale.reshape(shape))


def holds_codes(tensor: Tensor) -> bool:
    """Whether its integers stand for floats. A float tensor has a scale too, once it was rounded to a grid."""
    return "int" in tensor.type and tensor.quantization is not None and bool(tensor.quantization.scale.any())


class _Simulator:
    def __init__(self, editor: LiteRtEditor, subgraph: Subgraph) -> None:
        self._editor = editor
        self._subgraph = subgraph
        self._as_floats: dict[str, str] = {}

    def write(self) -> None:
        for operator in self._subgraph.operators:
            if operator.callees:  # it hands its tensors on as they are
                self._editor.append(operator)
            elif operator.code == "DEQUANTIZE":
                self._dequantize(operator)
            else:
                self._compute(operator)

    def _dequantize(self, operator: Operator) -> None:
        given = self._editor.tensors[operator.inputs[0]]
        if given.is_dense and holds_codes(given) and operator.outputs[0] not in self._subgraph.outputs:
            self._editor.put(Tensor.constant(operator.outputs[0], dequantized(given)))
        else:
            self._editor.append(operator)

    def _compute(self, operator: Operator) -> None:
        editor = self._editor
        operator = replace(operator, inputs=tuple(name and self._floats(name) for name in operator.inputs))
        if operator.code == "QUANTIZE":
            editor.append(operator)
            return
        rounded = [editor.tensors[name] for name in operator.outputs if name and holds_codes(editor.tensors[name])]
        exact = {tensor.name: editor.put(tensor.like(editor.fresh(f"{tensor.name}/exact"))) for tensor in rounded}
        editor.append(replace(operator, outputs=tuple(exact.get(name, name) for name in operator.outputs)))
        for tensor in rounded:
            editor.compute("QUANTIZE", [exact[tensor.name]], tensor)

    def _floats(self, name: str) -> str:
        editor = self._editor
        tensor = editor.tensors[name]
        if not holds_codes(tensor):
            return name
        if name not in self._as_floats:
            wanted = f"{name}/{FLOAT}"
            if tensor.is_dense:
                self._as_floats[name] = editor.constant(wanted, dequantized(tensor))
            else:
                self._as_floats[name] = editor.compute("DEQUANTIZE", [name], tensor.like(editor.fresh(wanted)))
        return self._as_floats[name]
