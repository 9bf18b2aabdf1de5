"""`Experts`: the experts of one mixture, run one by one, so that each matrix can be watched or exchanged."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from calibrant.backends.torch.layers import linear
from calibrant.llm.checkpoint.stacks import stacks_of
from calibrant.support.parallel import parallel_map

Multiply = Callable[[str, torch.Tensor], torch.Tensor]
"""Multiplies some rows by the matrix that has this name in the checkpoint."""


class Expert(NamedTuple):
    """The checkpoint's names for one expert's matrices."""

    first: tuple[str, ...]  # the gate's and the up projection's, or only the latter
    down: str


class Routed(NamedTuple):
    """The tokens that go to one expert."""

    tokens: torch.Tensor  # their numbers
    weights: torch.Tensor  # of shape (tokens, 1): what the expert's output is multiplied by


@dataclass(frozen=True, eq=False)
class Experts:
    module: Any  # transformers' own, which holds them stacked
    members: Sequence[Expert]

    @property
    def names(self) -> Iterator[str]:
        return iter(self._places)

    def matrix(self, name: str) -> torch.Tensor:
        """A float matrix, while its decoder layer is loaded."""
        stack, expert, part, parts = self._places[name]
        matrices = getattr(self.module, stack)[expert]
        return (matrices.T if self.module.is_transposed else matrices).chunk(parts)[part]

    def routed(self, chosen: torch.Tensor, weights: torch.Tensor) -> list[Routed]:
        """For each expert. Both arguments have a row for each token, and a column for each expert that it goes to."""
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(self.members)).tolist()
        by_expert = zip(
            (order // chosen.shape[-1]).split(counts), weights.flatten()[order, None].split(counts), strict=True
        )
        return [Routed(*each) for each in by_expert][: len(self.members)]

    def activations(self, multiply: Multiply, expert: Expert, rows: torch.Tensor) -> torch.Tensor:
        """What an expert's last matrix reads."""
        projected = self._biased(expert.first[0], torch.cat([multiply(name, rows) for name in expert.first], dim=-1))
        return self.module._apply_gate(projected) if self.module.has_gate else self.module.act_fn(projected)

    def run(
        self, multiply: Multiply, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """What the module gives for the same arguments."""

        def output_of(task: tuple[Expert, Routed]) -> torch.Tensor:
            expert, routed = task
            output = multiply(expert.down, self.activations(multiply, expert, hidden[routed.tokens]))
            return self._biased(expert.down, output) * routed.weights

        tasks = [task for task in zip(self.members, self.routed(chosen, weights), strict=True) if len(task[1].tokens)]
        # Gradients are traced by thread, so with them the experts run on this one.
        outputs = map(output_of, tasks) if hidden.requires_grad else parallel_map(output_of, tasks)
        total = torch.zeros_like(hidden)
        for (_, routed), output in zip(tasks, outputs, strict=True):
            total.index_add_(0, routed.tokens, output.to(total.dtype))
        return total

    def run_with(self, rounded: Mapping[str, torch.Tensor], *given: torch.Tensor) -> torch.Tensor:
        """`run` with these matrices, and with the float ones for the rest."""
        return self.run(self.multiplying(rounded), *given)

    def multiplying(self, rounded: Mapping[str, torch.Tensor]) -> Multiply:
        return lambda name, rows: linear(rows, rounded[name] if name in rounded else self.matrix(name))

    def _biased(self, name: str, output: torch.Tensor) -> torch.Tensor:
        """An expert's output from the stack that holds this matrix, with its bias."""
        stack, expert, *_ = self._places[name]
        return output + getattr(self.module, f"{stack}_bias")[expert] if self.module.has_bias else output

    @cached_property
    def _places(self) -> Mapping[str, tuple[str, int, int, int]]:
        """For each matrix: its stack, its expert, and which of how many parts of that expert's rows it is."""
        first_stack, down_stack = stacks_of(self.module)
        places: dict[str, tuple[str, int, int, int]] = {}
        for number, expert in enumerate(self.members):
            places |= {name: (first_stack, number, part, len(expert.first)) for part, name in enumerate(expert.first)}
            places[expert.down] = (down_stack, number, 0, 1)
        return places
