"""Completes an LSTM whose input, output and weights are int8, for the kernel that keeps its cell in int16."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from calibrant.backends.litert.editing import LiteRtEditor
from calibrant.backends.litert.graph import Operator, Quantization, Tensor
from calibrant.backends.litert.layouts import LSTM_BIASES, LSTM_CELL, LSTM_HIDDEN, LSTM_INPUT_WEIGHTS

# The cell's scale is a power of two. The kernel takes none coarser than the first, which spans -64 to 64.
_COARSEST_CELL = -9
_FINEST_CELL = -12
_GATES = 4


def with_integer_state(editor: LiteRtEditor, operator: Operator) -> Operator:
    """Its biases become int32, and its hidden state gets the grid of its output."""
    tensors = editor.tensors
    given = tensors[operator.inputs[0]].grid
    output = tensors[operator.outputs[0]].quantization
    assert given and output
    for weight_position, position in zip(LSTM_INPUT_WEIGHTS, LSTM_BIASES, strict=True):
        weight = tensors[operator.inputs[weight_position]].grid
        assert weight
        scale = float(given.scale) * float(weight.scale)
        bias = tensors[operator.inputs[position]]
        codes = np.rint(bias.values() / np.float64(scale)).clip(-(2**30), 2**30).astype(np.int32)
        operator = operator.with_input(position, editor.constant(bias.name, codes, _symmetric(scale)))

    cell = _symmetric(2.0 ** _cell_exponent(operator.option("cellClip")))
    editor.put(replace(tensors[operator.inputs[LSTM_HIDDEN]], type="int8", quantization=output, data=None))
    editor.put(replace(tensors[operator.inputs[LSTM_CELL]], type="int16", quantization=cell, data=None))

    # The kernel is chosen by their number. It reads a grid from only the last, which is the hidden state's.
    intermediates = [Tensor(editor.fresh("gate"), "float32", (0,)) for _ in range(_GATES)]
    intermediates.append(Tensor(editor.fresh("hidden"), "int8", (0,), quantization=output))
    return replace(operator, intermediates=tuple(map(editor.put, intermediates)))


def _cell_exponent(clip: float) -> int:
    if clip <= 0:
        return _COARSEST_CELL
    return min(max(math.floor(math.log2(clip)) + 1 - 15, _FINEST_CELL), _COARSEST_CELL)


def _symmetric(scale: float) -> Quantization:
    return Quantization(np.array([scale], np.float32), np.zeros(1, np.int64))
