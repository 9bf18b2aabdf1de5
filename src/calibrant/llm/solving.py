"""Solves the groups of one decoder layer as the walk reaches them, and stores each tensor at once.

Where the runtime rounds the layers' inputs too, each channel of an input first gets a gain (see `gains`). The weights
that read the channel undo it, and the norm or layer that makes the channel takes it on.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from calibrant.core.algorithms.gains import power_of_two_gain
from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.algorithms.low_bit import round_blocks
from calibrant.core.network.layers import Layer
from calibrant.core.numerics.blocks import BlockFormat, BlockMatrix
from calibrant.core.stats import GramStats, as_float32
from calibrant.errors import CalibrantError
from calibrant.llm.checkpoint.activations import find_producer
from calibrant.llm.checkpoint.model import CheckpointModel, DecoderLayer
from calibrant.llm.container import Container
from calibrant.llm.shards import Shards


@dataclass(frozen=True)
class GroupSolver:
    model: CheckpointModel
    decoder_layer: DecoderLayer
    container: Container
    shards: Shards
    formats: Mapping[str, BlockFormat]  # by the name of the weight
    smooths: bool
    solved: dict[str, BlockMatrix] = field(default_factory=dict)  # by layer, if a later group's gain may change them

    def __call__(self, group: Sequence[Layer], gram: GramStats | None) -> Mapping[str, np.ndarray]:
        """The matrices that it gives are for the input as it was before the gain."""
        gain = self._smooth(group, gram) if self.smooths and gram else np.ones(group[0].columns, np.float32)
        hessian = Hessian(gram, gain) if gram else None
        matrices = {}
        for layer in group:
            name = self._weight_name(layer.name)
            rounded = rounded_tensor(name, layer.matrix() / gain, self.formats[name], hessian)
            self.container.store(self.shards, name, [rounded])
            matrices[layer.name] = rounded.dequantize() * gain
            if self.smooths:
                self.solved[layer.name] = rounded
        return matrices

    def _smooth(self, group: Sequence[Layer], gram: GramStats) -> np.ndarray:
        """Stores the producer of the group's input with the gain, and gives that. Without a producer it is 1."""
        norms = [norm for norm in self.decoder_layer.anatomy.norms if self.model.weight_name(norm)]
        producer = find_producer(self.decoder_layer, [layer.name for layer in group], [*norms, *self.solved])
        if producer is None:
            return np.ones(group[0].columns, np.float32)
        gain = power_of_two_gain([layer.matrix() for layer in group], np.diag(gram.gram))
        vectors = [self.model.bias_name(producer)]
        if producer in self.solved:
            matrix = self.solved[producer]
            self.solved[producer] = replace(matrix, scale=matrix.scale * gain[:, None])
            self.container.store(self.shards, self._weight_name(producer), [self.solved[producer]])
        else:
            vectors.append(self._weight_name(producer))
        for name in filter(None, vectors):
            self.shards.put_values(name, as_float32(self.model.files.read(name)) * gain)
        return gain

    def _weight_name(self, part: str) -> str:
        name = self.model.weight_name(part)
        assert name
        return name


def rounded_tensor(name: str, matrix: np.ndarray, number: BlockFormat, hessian: Hessian | None) -> BlockMatrix:
    """The solver's result, or its complaint with the tensor's name."""
    try:
        return round_blocks(matrix, number, hessian)
    except CalibrantError as error:
        raise CalibrantError(f"{name}: {error}") from error
