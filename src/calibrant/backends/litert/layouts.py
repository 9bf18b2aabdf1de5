"""How an operator's inputs and weights differ between the file and the `Network`, which follows ONNX.

Activations do not differ: they keep the file's names and layout.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from calibrant.backends.litert.graph import Operator

WEIGHT_INDEX = 1
CLIPS = {"RELU6": (0, 6), "RELU_0_TO_1": (0, 1), "RELU_N1_TO_1": (-1, 1)}
UNSCALED = "/unscaled"  # ends the name of a float layer's output before the MUL that scales its channels

# Among the inputs of UNIDIRECTIONAL_SEQUENCE_LSTM. The others are peepholes, a projection and normalizations.
LSTM_INPUT_WEIGHTS = (1, 2, 3, 4)
LSTM_RECURRENT_WEIGHTS = (5, 6, 7, 8)
LSTM_BIASES = (12, 13, 14, 15)
LSTM_HIDDEN = 18
LSTM_CELL = 19

# For each input in the network, its position in the file.
_INPUT_POSITIONS = {"EMBEDDING_LOOKUP": (1, 0), "SPLIT": (1, 0), "TRANSPOSE_CONV": (2, 1, 3)}


class WeightLayout(NamedTuple):
    order: tuple[int, ...]  # transposes the file's weight into the network's
    output_axis: int  # in the file

    def to_file(self, weight: np.ndarray) -> np.ndarray:
        return weight.transpose(np.argsort(self.order))


WEIGHT_LAYOUTS = {
    "CONV_2D": WeightLayout((0, 3, 1, 2), output_axis=0),  # OHWI as OIHW
    "DEPTHWISE_CONV_2D": WeightLayout((3, 0, 1, 2), output_axis=3),  # 1HWO as O1HW
    "TRANSPOSE_CONV": WeightLayout((3, 0, 1, 2), output_axis=0),  # OHWI as IOHW
    "FULLY_CONNECTED": WeightLayout((0, 1), output_axis=0),
}


def file_position(operator: Operator, index: int) -> int:
    """Where the file has the input that the network has at this index."""
    positions = _INPUT_POSITIONS.get(operator.code)
    return positions[index] if positions else index


def network_inputs(operator: Operator) -> tuple[str, ...]:
    positions = _INPUT_POSITIONS.get(operator.code)
    return tuple(map(operator.input, positions)) if positions else operator.inputs
