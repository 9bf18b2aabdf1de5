"""`Planner`: makes plans for one network, recipe and target, from statistics that are collected once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from calibrant.network.graph import Network
from calibrant.planning.defects import activation_defects, constant_defects
from calibrant.planning.needs import layers_to_walk, require_rows
from calibrant.planning.place import place
from calibrant.planning.placement import Defect, PlacedLayer, Placement
from calibrant.planning.plan import Plan
from calibrant.planning.rules import Override, RuleSet
from calibrant.planning.solve import solve
from calibrant.planning.target import Target
from calibrant.planning.weights import LowBitGroup
from calibrant.stats import Statistics

Walk = Callable[[Sequence[PlacedLayer]], Sequence[LowBitGroup]]
"""Solves layers below 8 bits by running the model on data."""


@dataclass(frozen=True, eq=False)
class Planner:
    network: Network
    rules: RuleSet
    target: Target
    defects: Mapping[str, Defect]
    stats: Statistics = field(default_factory=Statistics)
    walk: Walk | None = None

    @classmethod
    def of(cls, network: Network, rules: RuleSet, target: Target) -> Planner:
        """A planner that has seen the weights, but no data."""
        return cls(network, rules, target, constant_defects(place(network, rules, target)))

    def with_statistics(self, stats: Statistics) -> Planner:
        placement = self.place()
        require_rows(placement, stats)
        return replace(self, stats=stats, defects={**self.defects, **activation_defects(placement, self.target, stats)})

    def place(self, overrides: Mapping[str, Override] | None = None) -> Placement:
        return place(self.network, self.rules, self.target, self.defects, overrides)

    def plan(self, overrides: Mapping[str, Override] | None = None) -> Plan:
        placement = self.place(overrides)
        layers = layers_to_walk(placement)
        walked = self.walk(layers) if self.walk and layers else ()
        return solve(placement, self.target, self.rules, self.stats, walked)
