"""Decides for each gate, such as SiLU or squeeze-and-excite, whether it runs on integers.

On integers it keeps a chain of convolutions whole. In float it is slower, but rounds less, and lets the channels on
both of its sides be rescaled.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from calibrant.core.network.graph import Op
from calibrant.core.recipes.rules import Override
from calibrant.graph.planning.activations import RangeOption
from calibrant.graph.planning.costs import Clock
from calibrant.graph.planning.groups import Group
from calibrant.graph.planning.placement import Placement
from calibrant.graph.planning.target import Target

# What a float gate takes beyond an integer one, in passes over its output: DQ and Q, and two changes of layout.
_EXTRA_PASSES = 3.0

IN_FLOAT = Override({"exclude": True}, "more accurate in float")


class Gate(NamedTuple):
    activation: Op  # the Sigmoid or its like
    product: Op  # the Mul that it feeds

    @property
    def tensors(self) -> set[str]:
        return {*self.activation.inputs, *self.product.inputs, *self.product.outputs}


def integer_gates(placement: Placement, target: Target) -> list[Gate]:
    network = placement.network
    gates = []
    for op in network.ops:
        if op.kind in target.integer_gates and placement.quantizers.for_all(op.outputs[0]):
            product = network.only_consumer(op.outputs[0])
            if product and product.kind == "Mul":
                gates.append(Gate(op, product))
    return gates


def better_in_float(
    gates: Sequence[Gate],
    on_integers: Sequence[tuple[Group, RangeOption]],
    in_float: Sequence[tuple[Group, RangeOption]],
    clock: Clock,
    price_of_time: float,
) -> list[Gate]:
    """Given the options of all groups with every gate on integers, and with every gate in float."""
    integer_costs = _costs_by_tensor(on_integers, price_of_time)
    float_costs = _costs_by_tensor(in_float, price_of_time)
    chosen = []
    for gate in gates:
        saved = sum(integer_costs[tensor] - float_costs[tensor] for tensor in sorted(gate.tensors))
        if saved > price_of_time * _EXTRA_PASSES * clock.pass_over(gate.product.outputs[0]):
            chosen.append(gate)
    return chosen


def _costs_by_tensor(chosen: Sequence[tuple[Group, RangeOption]], price_of_time: float) -> Mapping[str, float]:
    costs: dict[str, float] = defaultdict(float)
    for group, option in chosen:
        shared = (option.added_weight_error + price_of_time * option.time) / len(group.quantizers)
        for quantizer, choice in zip(group.quantizers, option.ranges, strict=True):
            costs[quantizer.tensor] += choice.error + shared
    return costs
