"""The operators that Circle adds to LiteRT's, written with those that LiteRT has.

    INSTANCE_NORM(x, gamma, beta) = (x - mean(x)) / sqrt(variance(x) + epsilon) * gamma + beta
    RMS_NORM(x, gamma)            = x / sqrt(mean(x * x) + epsilon) * gamma

The first takes its means over H and W of an NHWC tensor, or over L of an NCL one. The second takes the last axis.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from calibrant.backends.litert.editing import LiteRtEditor
from calibrant.backends.litert.graph import Graph, Operator, Options, Subgraph
from calibrant.errors import CalibrantError

_OPERANDS = {"INSTANCE_NORM": 3, "RMS_NORM": 2}
_WITHOUT_COUNTERPART = ("ATTENTION", "BCQ_FULLY_CONNECTED", "BCQ_GATHER", "GRU", "ROPE", "RUN_MODEL")
_TABLES = {"ADD": "AddOptions", "MUL": "MulOptions", "SUB": "SubOptions"}


def in_litert_operators(graph: Graph) -> Graph:
    """The same computation without Circle's own operators, which must be in float. Tensors keep their names."""
    for operator in graph.operators:
        if operator.code in _WITHOUT_COUNTERPART:
            raise CalibrantError(
                f"{operator.name!r} is a {operator.code}, which only ONE's own runtimes have, so LiteRT can neither "
                "run nor hold this model. Convert it without fusing that operator."
            )
    if not any(operator.code in _OPERANDS for operator in graph.operators):
        return graph
    editor = LiteRtEditor(graph)

    def build(subgraph: Subgraph) -> None:
        for operator in subgraph.operators:
            if operator.code in _OPERANDS:
                _Normalization(editor, operator).write()
            else:
                editor.append(operator)

    return editor.rebuilt(build)


def check_operators(graph: Graph) -> None:
    """Raise ValueError for a normalization that lacks what its formula needs."""
    for operator in graph.operators:
        count = _OPERANDS.get(operator.code)
        if count is None:
            continue
        if len(operator.inputs) != count or len(operator.outputs) != 1 or "" in (*operator.inputs, *operator.outputs):
            raise ValueError(f"its {operator.code} {operator.name!r} lacks an input or an output")
        ranks = (3, 4) if operator.code == "INSTANCE_NORM" else range(1, 6)
        if len(shape := graph.tensors[operator.inputs[0]].shape) not in ranks:
            raise ValueError(f"the input of its {operator.code} {operator.name!r} has the shape {shape}")


class _Normalization:
    def __init__(self, editor: LiteRtEditor, operator: Operator) -> None:
        self._editor = editor
        self._operator = operator
        self._output = editor.tensors[operator.outputs[0]]
        self._rank = len(editor.tensors[operator.inputs[0]].shape)
        is_over_an_image = operator.code == "INSTANCE_NORM" and self._rank == 4
        self._axes = (1, 2) if is_over_an_image else (self._rank - 1,)

    def write(self) -> None:
        editor = self._editor
        if self._operator.code == "RMS_NORM":
            given, gamma = self._operator.inputs
            editor.compute("MUL", [self._normalized(given), gamma], self._output, Options("MulOptions"))
            return
        given, gamma, beta = self._operator.inputs
        centred = self._step("SUB", given, self._mean(given))
        scaled = self._step("MUL", self._normalized(centred), self._along_channels(gamma))
        function = {"fusedActivationFunction": self._operator.option("fusedActivationFunction")}
        editor.compute("ADD", [scaled, self._along_channels(beta)], self._output, Options("AddOptions", function))

    def _normalized(self, tensor: str) -> str:
        """Divided by its root mean square."""
        epsilon = self._constant("epsilon", np.array([self._operator.option("epsilon")], np.float32))
        power = self._step("ADD", self._mean(self._step("MUL", tensor, tensor)), epsilon)
        return self._step("MUL", tensor, self._step("RSQRT", power))

    def _step(self, code: str, *inputs: str) -> str:
        """An element-wise operator, whose result has the shape of its first input."""
        result = self._editor.tensors[inputs[0]].like(self._fresh(code))
        return self._editor.compute(code, list(inputs), result, Options(_TABLES[code]) if code in _TABLES else None)

    def _mean(self, tensor: str) -> str:
        given = self._editor.tensors[tensor]
        shape = tuple(1 if axis in self._axes else size for axis, size in enumerate(given.shape))
        result = replace(given.like(self._fresh("MEAN")), shape=shape, free_axes=given.free_axes - set(self._axes))
        axes = self._constant("axes", np.array(self._axes, np.int32))
        return self._editor.compute("MEAN", [tensor, axes], result, Options("ReducerOptions", {"keepDims": True}))

    def _along_channels(self, vector: str) -> str:
        if self._rank == 4:
            return vector
        given = self._editor.tensors[vector]
        column = replace(given.like(self._fresh("column")), shape=(given.size, 1))
        return self._editor.compute("RESHAPE", [vector, self._constant("shape", np.array([-1, 1], np.int32))], column)

    def _constant(self, suffix: str, values: np.ndarray) -> str:
        return self._editor.constant(f"{self._output.name}/{suffix}", values)

    def _fresh(self, suffix: str) -> str:
        return self._editor.fresh(f"{self._output.name}/{suffix}")
