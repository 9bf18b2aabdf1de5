"""`Planner`: makes plans for one network, recipe and target, from statistics that are collected once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from calibrant.core.algorithms.mixed_precision import Choice, best_trade, price_of_time
from calibrant.core.network.graph import Network
from calibrant.core.recipes.rules import Override, RuleSet
from calibrant.core.recipes.settings import AUTO, NONE
from calibrant.core.stats import Statistics
from calibrant.graph.planning.activations import RangeOption
from calibrant.graph.planning.defects import activation_defects, constant_defects
from calibrant.graph.planning.entries import FLOAT_EDGES, EdgeTypes, Mode
from calibrant.graph.planning.gates import IN_FLOAT, Gate, better_in_float, integer_gates
from calibrant.graph.planning.groups import Group
from calibrant.graph.planning.modelling import Modeller
from calibrant.graph.planning.needs import require_rows
from calibrant.graph.planning.place import place
from calibrant.graph.planning.placement import Defect, Placement
from calibrant.graph.planning.plan import Plan
from calibrant.graph.planning.schemes import activation_format
from calibrant.graph.planning.solver import Solver, Walk
from calibrant.graph.planning.table import build_table
from calibrant.graph.planning.target import Target

_BY_DEFAULT = "by auto, since it would cause too much of the error at the output"
_TIED = "without data, a head that is tied to its embedding table keeps 8 bits"
_PLAIN_INT8 = {"weights": "int8", "granularity": None, "block_size": None, "symmetric_weights": None}


@dataclass(frozen=True, eq=False)
class Planner:
    """Makes plans. It decides the price of time, then the gates, and then the layers' precisions, each once."""

    network: Network
    rules: RuleSet
    target: Target
    edges: EdgeTypes
    defects: Mapping[str, Defect]
    stats: Statistics = field(default_factory=Statistics)
    walk: Walk | None = None
    pinned: Mapping[str, Override] = field(default_factory=dict)  # they hold in every placement

    @classmethod
    def of(cls, network: Network, rules: RuleSet, target: Target, edges: EdgeTypes = FLOAT_EDGES) -> Planner:
        """A planner that has seen the weights, but no data."""
        return cls(network, rules, target, edges, constant_defects(place(network, rules, target, edges=edges)))

    def with_statistics(self, stats: Statistics) -> Planner:
        planner = replace(self, pinned={**self.pinned, **_signature_overrides(self.network, stats)})
        placement = planner.place()
        require_rows(placement, stats)
        return replace(
            planner, stats=stats, defects={**self.defects, **activation_defects(placement, self.target, stats)}
        )

    def place(self, overrides: Mapping[str, Override] | None = None) -> Placement:
        return place(
            self.network, self.rules, self.target, self.defects, {**self.pinned, **(overrides or {})}, self.edges
        )

    def without_data(self) -> Planner:
        """A tied head keeps 8 bits, unless a rule names it.

        Rounded to nearest at 4 bits it can ruin the model, and it would need codes apart from its table's.
        """
        placement = self.place()
        gathered = {op.inputs[0] for op in self.network.ops if op.kind == "Gather"}
        heads = [head for head in map(placement.tied_layer, gathered) if head and head.name not in placement.ruled]
        pinned = {
            head.name: Override({**_PLAIN_INT8, "activations": activation_format(head.settings, self.target)}, _TIED)
            for head in heads
            if head.scheme and head.scheme.format.bits < 8
        }
        return replace(self, pinned=pinned)

    def plan(self) -> Plan:
        """The plan when no budget is set."""
        if not self._is_left_to_auto:
            return self._solver.solve(self.place(self._gate_overrides), self._price_of_time)
        default = self.default_choice()
        return self.plan_for(default, default, _BY_DEFAULT)

    def plan_for(self, choice: Choice, default: Choice, purpose: str, is_final: bool = False) -> Plan:
        """The plan with these precisions.

        Args:
            choice: The precisions.
            default: Those that there would be without a budget.
            purpose: The reason that is given for each unit that is not where the default has it.
            is_final: Solve the layers below 8 bits for this very mix, and take no codes from an earlier one.
        """
        overrides = dict(self._gate_overrides)
        for unit, index in choice.indices.items():
            overrides |= choice.overrides(unit, _BY_DEFAULT if index == default.indices[unit] else purpose)
        placement = self.place(overrides)
        if is_final:
            self._solver.forget_other_walk(placement)
        return self._solver.solve(placement, self._price_of_time)

    def default_choice(self, narrow: bool = False) -> Choice:
        """The precisions when no budget is set. With `narrow`, its table also offers 4-bit weights."""
        placement = self.place(self._gate_overrides)
        modeller = Modeller(placement, self._solver.estimates)
        table = build_table(modeller, self.target, self._solver.clock, self._chosen(placement), narrow)
        as_placed = Choice.as_placed(table)
        return best_trade(as_placed, self.target.auto.enough_sqnr) if self._is_left_to_auto else as_placed

    @property
    def may_be_rescued(self) -> bool:
        """Integer inputs or outputs say that the device has no float kernels."""
        has_float_edges = set(self.edges.inputs + self.edges.outputs) <= {"float32"}
        return self.target.auto.is_rescued and self._may_widen and has_float_edges

    @property
    def _is_left_to_auto(self) -> bool:
        return self._may_widen and not (self.target.auto.stays_integer and self._is_integer_throughout)

    @property
    def _may_widen(self) -> bool:
        """Whether the user named no precision, and the runtime has float kernels to move a layer to."""
        defaults = self.rules.defaults
        is_unnamed = defaults.is_auto and defaults.activations == AUTO and defaults.weights is None
        return is_unnamed and defaults.mixed_precision and NONE in self.target.activations and bool(self.stats)

    @cached_property
    def _is_integer_throughout(self) -> bool:
        placement = self.place()
        return not placement.left_float and all(placed.mode is Mode.STATIC for placed in placement.layers.values())

    @cached_property
    def _solver(self) -> Solver:
        return Solver(self.network, self.rules, self.target, self.stats, self.walk)

    @cached_property
    def _gates(self) -> list[Gate]:
        return integer_gates(self.place(), self.target)

    @cached_property
    def _most_accurate_placement(self) -> Placement:
        return self.place(_in_float(self._gates))

    @cached_property
    def _price_of_time(self) -> float:
        most_accurate = self._solver.choose_options(self._most_accurate_placement, price_of_time=0.0)
        return price_of_time(sum(option.error for _, option in most_accurate))

    @cached_property
    def _gate_overrides(self) -> dict[str, Override]:
        estimates = self._solver.estimates
        estimated = [gate for gate in self._gates if estimates.of_tensor(gate.activation.outputs[0])]
        in_float = [gate for gate in self._gates if gate not in estimated]
        if estimated:
            in_float += better_in_float(
                estimated,
                self._chosen(self.place()),
                self._chosen(self._most_accurate_placement),
                self._solver.clock,
                self._price_of_time,
            )
        return _in_float(in_float)

    def _chosen(self, placement: Placement) -> list[tuple[Group, RangeOption]]:
        return self._solver.choose_options(placement, self._price_of_time)


def _signature_overrides(network: Network, stats: Statistics) -> dict[str, Override]:
    """Leaves in float the operators of signatures that got no data.

    A signature that reads another's variable was observed with that variable empty, so only its weights are quantized.
    """
    seen = {op.scope for op in network.ops if any(name in stats for name in (*op.inputs, *op.outputs))}
    run = {scope for entry in network.signatures.values() if seen & entry.scopes for scope in entry.scopes}
    overrides: dict[str, Override] = {}
    for key, entry in network.signatures.items():
        own = [op for op in network.ops if op.scope in entry.scopes]
        if entry.reads_from_others:
            override = Override({"activations": NONE}, f"the signature {key!r} reads a variable that another writes")
            overrides |= {op.name: override for op in own if op.scope in run}
        override = Override({"exclude": True}, f"the signature {key!r} got no data")
        overrides |= {op.name: override for op in own if op.scope not in run}
    return overrides if run else {}


def _in_float(gates: Sequence[Gate]) -> dict[str, Override]:
    return {gate.activation.name: IN_FLOAT for gate in gates}
