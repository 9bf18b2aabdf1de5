"""What each expert's matrices read: the tokens that the model quantized so far routes to it.

An expert's output counts in proportion to a token's routing weight, so each row is multiplied by that. Every expert
also borrows a fixed number of rows' worth from all tokens of its layer. That decides for one that gets few tokens,
and matters little for a busy one:

- Its first matrices borrow from the Hessian of the mixture's input.
- Its last matrix reads channels of its own, so it borrows what the expert makes of some of those tokens.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch

from calibrant.backends.torch.describe import residual_name, tensor_name
from calibrant.backends.torch.layers import linear
from calibrant.backends.torch.sections import routing_names
from calibrant.core.algorithms.sampling import evenly_spaced_rows
from calibrant.core.algorithms.validation import fold_of
from calibrant.core.numerics.arrays import Array
from calibrant.core.stats import GramStats, InputRows
from calibrant.flow.gram import Pair, massive_row_factors
from calibrant.llm.checkpoint.device import Device, to_host
from calibrant.llm.checkpoint.experts import Experts, Routed
from calibrant.llm.container import Slot

# Borrowed rows for each input of a matrix. It is not tuned: fewer rows than inputs do not determine a Hessian, and
# this halves that gap for an idle expert without outweighing a busy one.
_BORROWED_ROWS = 0.5


class Observed(NamedTuple):
    """What the solver knows of one input."""

    gram: GramStats
    folds: Sequence[InputRows]  # some of its rows for each kind of text, to choose the damping by

    def for_slot(self, slot: Slot) -> Observed:
        """The same, with the input's channels in the order in which this matrix is stored."""
        if slot.column_order is None:
            return self

        def columns(array: Array | None) -> Array | None:
            return None if array is None else slot.in_stored_order(array)

        def rows(array: Array | None) -> Array | None:
            return None if array is None else slot.in_stored_order(array.T).T

        sums = self.gram
        gram = GramStats(sums.count, rows(columns(sums.gram)), rows(columns(sums.drift)), rows(sums.output_drift))
        return Observed(
            gram, [InputRows(columns(fold.values), columns(fold.error), fold.output_error) for fold in self.folds]
        )


class ExpertInputs:
    """The input of one mixture, for all batches. Its methods may run on several threads.

    Args:
        name: That of the experts' module.
        experts: The experts.
        kinds: The batches of each kind of text.
        device: Where the sums are made.
    """

    def __init__(self, name: str, experts: Experts, kinds: Sequence[Sequence[Pair]], device: Device) -> None:
        pairs = [pair for kind in kinds for pair in kind]

        def joined(arrays: Sequence[np.ndarray]) -> torch.Tensor:
            return device.tensor(np.concatenate(arrays))

        input_name = tensor_name(name, "input")
        self._rows, self._errors = map(joined, zip(*(pair.rows_and_errors(input_name) for pair in pairs), strict=True))
        chosen, weights = (joined([pair.rounded[key] for pair in pairs]) for key in routing_names(name))
        self._experts = experts
        self._device = device
        self._routed = experts.routed(chosen, weights)
        self._typical_weight = float((weights**2).mean()) ** 0.5
        self._layer = GramStats.of(self._rows)
        counts = [sum(len(pair.rounded[routing_names(name)[0]]) for pair in kind) for kind in kinds]
        self._kinds = list(pairwise([0, *accumulate(counts)]))

        # The experts of a token share the residual's error R as w R / sum(w^2), the least change that adds up to it.
        self._residual_errors = None
        if all(residual_name(name) in pair.rounded for pair in pairs):
            errors = joined([pair.residual_errors(residual_name(name)) for pair in pairs])
            self._residual_errors = errors / (weights**2).sum(dim=1, keepdim=True).clamp(min=1e-12)

    def of_first(self, number: int) -> Observed:
        """The input of an expert's gate and up projection."""
        routed = self._routed[number]
        own = InputRows(self._rows[routed.tokens] * routed.weights, self._errors[routed.tokens] * routed.weights)
        return self._observed(routed, own, self._layer)

    def of_down(self, number: int, rounded: Mapping[str, torch.Tensor]) -> Observed:
        """The input of its down projection, once its first matrices are these."""
        experts = self._experts
        expert = experts.members[number]
        routed = self._routed[number]
        rows = self._rows[routed.tokens]
        activations = experts.activations(experts.multiplying(rounded), expert, rows)
        exact = experts.activations(experts.multiplying({}), expert, rows + self._errors[routed.tokens])
        missing = linear(exact - activations, experts.matrix(expert.down))
        if self._residual_errors is not None:
            missing += self._residual_errors[routed.tokens] * routed.weights
        weights = routed.weights * self._massive_row_factors(activations)
        own = InputRows(activations * weights, None, missing * weights)

        others = evenly_spaced_rows(self._rows, _rows_to_borrow(activations.shape[1]))
        lent = experts.activations(experts.multiplying(rounded), expert, others)
        return self._observed(routed, own, GramStats.of(lent * self._massive_row_factors(lent)))

    def _massive_row_factors(self, rows: torch.Tensor) -> torch.Tensor:
        return self._device.tensor(massive_row_factors(to_host(rows)))

    def _observed(self, routed: Routed, own: InputRows, lender: GramStats) -> Observed:
        sums = GramStats.of(*own)
        borrowed = _rows_to_borrow(own.values.shape[1])
        gram = sums.gram + lender.gram * (self._typical_weight**2 * borrowed / max(lender.count, 1))
        of_kinds = [own.select((routed.tokens >= start) & (routed.tokens < stop)) for start, stop in self._kinds]
        folds = [fold_of(rows, len(rows.values)) for rows in of_kinds]
        return Observed(GramStats(sums.count + borrowed, gram, sums.drift, sums.output_drift), folds)


def _rows_to_borrow(columns: int) -> int:
    return max(int(_BORROWED_ROWS * columns), 1)
