"""Solves the groups of one decoder layer as the walk reaches them, and stores each tensor at once.

Where the runtime rounds the layers' inputs too, each channel of an input first gets a gain (see `gains`). The weights
that read the channel undo it, and the norm or layer that makes the channel takes it on.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from calibrant.backends.torch.sections import TapeSection
from calibrant.core.algorithms.gains import power_of_two_gain
from calibrant.core.algorithms.low_bit import USUAL_STRENGTH, block_size_of, round_blocks
from calibrant.core.algorithms.validation import fold_of, fold_size, validated
from calibrant.core.network.layers import Layer
from calibrant.core.numerics.arrays import to_numpy
from calibrant.core.numerics.blocks import BlockFormat, BlockMatrix
from calibrant.core.stats import GramStats, InputRows, as_float32
from calibrant.errors import CalibrantError
from calibrant.flow.gram import GroupInput, Pair
from calibrant.llm.checkpoint.activations import find_producer
from calibrant.llm.checkpoint.model import CheckpointModel, DecoderLayer
from calibrant.llm.container import Container
from calibrant.llm.routed import ExpertInputs, Observed
from calibrant.llm.work import WorkFolder
from calibrant.support.parallel import parallel_map


class ForInputs(NamedTuple):
    """What is done for a runtime that rounds each layer's input too."""

    smooths: bool = False
    keeps_peaks: bool = False  # the largest magnitude of each input, for a scale that is set beforehand


@dataclass(frozen=True)
class GroupSolver:
    decoder_layer: DecoderLayer
    container: Container
    work: WorkFolder
    formats: Mapping[str, BlockFormat]  # by the name of the weight
    kinds: Sequence[Sequence[int]]  # for each kind of text, the numbers of its streams
    for_inputs: ForInputs
    solved: dict[str, BlockMatrix] = field(default_factory=dict)  # by layer, if a later group's gain may change them

    def __call__(self, section: TapeSection, pairs: Sequence[Pair]) -> Mapping[str, Any]:
        """Solves what follows a section. The matrices that it gives are for the input as it was before the gain."""
        kinds = [[pairs[index] for index in kind] for kind in self.kinds]
        if section.next_experts:
            return {section.next_experts: self._solve_experts(section.next_experts, kinds)}
        return self._solve_group(section.next_layers, kinds) if section.next_layers else {}

    def _solve_group(self, group: Sequence[Layer], kinds: Sequence[Sequence[Pair]]) -> dict[str, torch.Tensor]:
        model = self.decoder_layer.model
        observed = _observed(model, group, kinds)
        gain = self._smooth(group, observed.gram) if self.for_inputs.smooths and observed else None
        names = {layer.name: self._weight_name(layer.name) for layer in group}
        rounded = self._solve_together(list(names.values()), observed, gain)
        if self.for_inputs.keeps_peaks and observed:
            inputs = (pair.rounded[group[0].input] for kind in kinds for pair in kind if group[0].input in pair.rounded)
            peak = max(float(np.abs(each).max(initial=0)) for each in inputs)
            for name in names.values():
                self.work.shards.put_input_peak(name, peak)
        if self.for_inputs.smooths:
            self.solved.update({layer: rounded[name].in_numpy() for layer, name in names.items()})
        matrices = dict(zip(names, self._values_of(rounded).values(), strict=True))
        return matrices if gain is None else {name: each * model.device.tensor(gain) for name, each in matrices.items()}

    def _solve_experts(self, name: str, kinds: Sequence[Sequence[Pair]]) -> dict[str, torch.Tensor]:
        model = self.decoder_layer.model
        experts = model.experts[name]
        inputs = ExpertInputs(name, experts, kinds, model.device)

        def matrices(names: Sequence[str], observed: Observed) -> dict[str, torch.Tensor]:
            rounded = [name for name in names if name in self.formats]
            return self._values_of(self._solve_together(rounded, observed)) if rounded else {}

        def solve(number: int) -> dict[str, torch.Tensor]:
            expert = experts.members[number]
            first = matrices(expert.first, inputs.of_first(number))
            return first | matrices([expert.down], inputs.of_down(number, first))

        return {
            key: matrix for each in parallel_map(solve, range(len(experts.members))) for key, matrix in each.items()
        }

    def _solve_together(
        self, names: Sequence[str], observed: Observed | None, gain: np.ndarray | None = None
    ) -> dict[str, BlockMatrix]:
        """Rounds and stores the matrices that read one input."""
        model = self.decoder_layer.model
        slots = self.container.slots
        if len(names) > 1 and any(slots[name].column_order is not None for name in names):
            return {name: self._solve_together([name], observed)[name] for name in names}
        observed = observed.for_slot(slots[names[0]]) if observed else None
        weights = {name: slots[name].in_stored_order(model.loaded_matrix(name)) for name in names}
        if gain is not None:
            weights = {name: matrix / model.device.tensor(gain) for name, matrix in weights.items()}
        block_sizes = {name: block_size_of(self.formats[name], weights[name]) for name in names}
        in_order = sorted(names, key=block_sizes.__getitem__)  # each block size takes a factor of its own

        hessian, strength = None, USUAL_STRENGTH
        if observed:
            with naming(names[0]):
                hessian, strength = validated(*observed, list(weights.values()), block_sizes[in_order[0]], gain)
        rounded = {}
        for name in in_order:
            row_feedback = self.work.row_feedback(name, model.device.tensor)
            with naming(name):
                rounded[name] = round_blocks(weights[name], self.formats[name], hessian, strength, row_feedback)
        parallel_map(lambda name: self.container.store(self.work.shards, name, [rounded[name]]), names)
        return {name: rounded[name] for name in names}

    def _values_of(self, rounded: Mapping[str, BlockMatrix]) -> dict[str, torch.Tensor]:
        """As the model multiplies by them."""

        def values(name: str) -> torch.Tensor:
            return self.container.slots[name].in_own_order(rounded[name].dequantize())

        return dict(zip(rounded, parallel_map(values, list(rounded)), strict=True))

    def _smooth(self, group: Sequence[Layer], gram: GramStats) -> np.ndarray | None:
        """Stores the producer of the group's input with the gain, and gives that. Without a producer there is none."""
        model = self.decoder_layer.model
        norms = [norm for norm in self.decoder_layer.anatomy.norms if model.weight_name(norm)]
        producer = find_producer(self.decoder_layer, [layer.name for layer in group], [*norms, *self.solved])
        if producer is None:
            return None
        gain = power_of_two_gain([layer.matrix() for layer in group], to_numpy(gram.gram.diagonal()))
        vectors = [model.bias_name(producer)]
        if producer in self.solved:
            matrix = self.solved[producer]
            self.solved[producer] = replace(matrix, scale=matrix.scale * gain[:, None])
            self.container.store(self.work.shards, self._weight_name(producer), [self.solved[producer]])
        else:
            vectors.append(self._weight_name(producer))
        for name in filter(None, vectors):
            self.work.shards.put_values(name, as_float32(model.files.read(name)) * gain)
        return gain

    def _weight_name(self, part: str) -> str:
        name = self.decoder_layer.model.weight_name(part)
        assert name
        return name


def _observed(model: CheckpointModel, group: Sequence[Layer], kinds: Sequence[Sequence[Pair]]) -> Observed | None:
    """None if the text does not reach the group."""
    pairs = [pair for kind in kinds for pair in kind]
    group_input = GroupInput(model.network, group, pairs, model.device.tensor, has_massive_rows=True)
    gram = group_input.gram()
    if gram is None:
        return None
    folds = []
    for kind in kinds:
        reaching = [pair for pair in kind if group[0].input in pair.rounded]
        count = sum(map(group_input.row_count, reaching))
        last: list[InputRows] = []
        while reaching and sum(len(rows.values) for rows in last) < fold_size(count):
            last.insert(0, group_input.rows(reaching.pop()))
        folds += [fold_of(InputRows.joined(last), count)] if last else []
    return Observed(gram, folds)


@contextmanager
def naming(tensor: str) -> Iterator[None]:
    """The solver's complaints get the tensor's name."""
    try:
        yield
    except CalibrantError as error:
        raise CalibrantError(f"{tensor}: {error}") from error
