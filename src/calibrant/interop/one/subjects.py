"""What ONE's flow asks of a model, whichever kind of file it came from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from calibrant.backends.model import Model, Prepared
from calibrant.files import PathLike
from calibrant.interop.one.dump import Dump
from calibrant.planning.plan import Plan
from calibrant.planning.target import Target

Ranges = Mapping[str, tuple[float, float]]


@dataclass(frozen=True)
class EdgeTypes:
    """ONE's --input_type and --output_type: none, one for all, or one for each."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()


class Outcome(Protocol):
    """What a stage made."""

    @property
    def dump(self) -> Dump:
        """Each tensor's fields."""

    def save(self, path: PathLike) -> None:
        """Write what the file's name asks for."""


class Subject(Protocol):
    """A float model that ONE's rules are applied to."""

    @property
    def model(self) -> Prepared:
        """As the planner takes it."""

    @property
    def aliases(self) -> Mapping[str, str]:
        """The network's names for the tensors that the file names otherwise."""

    def target(self, edges: EdgeTypes | None, dtype: str) -> Target:
        """ONE's rules for it. `dtype` is the default type; there are no `edges` in a stage that leaves them float."""

    def with_rounded_weights(self, plan: Plan) -> Model[Any]:
        """The float model that ONE records ranges on."""

    def rounded(self, plan: Plan, ranges: Ranges) -> Outcome:
        """That model, with the range that was recorded for each of these activations."""

    def quantized(self, plan: Plan, target: Target) -> Outcome:
        """The model with the plan's codes and grids."""
