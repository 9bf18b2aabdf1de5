"""What ONE's flow asks of a model, whichever kind of file it came from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from calibrant.backends.model import Model, Prepared
from calibrant.graph.planning.entries import EdgeTypes
from calibrant.graph.planning.plan import Plan
from calibrant.graph.planning.target import Target
from calibrant.interop.one.dump import Dump
from calibrant.support.files import PathLike

Ranges = Mapping[str, tuple[float, float]]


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

    @property
    def target(self) -> Target:
        """ONE's rules for it."""

    def edge_types(self, asked: EdgeTypes, dtype: str) -> EdgeTypes:
        """The types of its inputs and outputs, which are `dtype` where none is asked for."""

    def with_rounded_weights(self, plan: Plan) -> Model[Any]:
        """The float model that ONE records ranges on."""

    def rounded(self, plan: Plan, ranges: Ranges) -> Outcome:
        """The model with rounded weights, and the range that was recorded for each of these activations."""

    def quantized(self, plan: Plan, target: Target) -> Outcome:
        """The model with the plan's codes and grids."""
