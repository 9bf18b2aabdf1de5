"""`Solver`: does the costly work behind a plan, and does it once however many plans are tried."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from calibrant.core.network.graph import Network
from calibrant.core.network.layers import find_layers
from calibrant.core.recipes.rules import RuleSet
from calibrant.core.stats import Statistics, row_samples
from calibrant.core.stats.channels import DEFAULT_ROWS
from calibrant.graph.planning.activations import RangeOption, cheapest, options_for
from calibrant.graph.planning.assemble import Chosen, assemble, awq_choice, layer_contexts, quantizer_grids
from calibrant.graph.planning.costs import Clock
from calibrant.graph.planning.entries import LayerPlan
from calibrant.graph.planning.estimates import Estimates
from calibrant.graph.planning.groups import Group, find_groups
from calibrant.graph.planning.modelling import Modeller
from calibrant.graph.planning.needs import layers_to_walk
from calibrant.graph.planning.placement import PlacedLayer, Placement
from calibrant.graph.planning.plan import Plan
from calibrant.graph.planning.target import Target
from calibrant.graph.planning.weights import LayerContext, LowBitGroup, solve_layer
from calibrant.support.memory import release_memory
from calibrant.support.parallel import one_blas_thread, parallel_map
from calibrant.support.progress import track

_LARGE_LAYER = 10_000_000  # values

Walk = Callable[[Sequence[PlacedLayer]], Sequence[LowBitGroup]]
"""Solves layers below 8 bits by running the model on data."""


class Solver:
    def __init__(
        self, network: Network, rules: RuleSet, target: Target, stats: Statistics, walk: Walk | None = None
    ) -> None:
        self.estimates = Estimates.of(stats)
        self.clock = Clock(find_layers(network), self.estimates)
        self._rules = rules
        self._target = target
        self._stats = stats
        self._walk = walk
        self._options: dict[Hashable, list[RangeOption]] = {}
        self._layer_plans: dict[Hashable, LayerPlan] = {}
        self._walked_names: set[str] = set()
        self._walked: Sequence[LowBitGroup] = ()

    def solve(self, placement: Placement, price_of_time: float = 0.0) -> Plan:
        """Activations come first, and then the weights that must fit them."""
        walked = self._walk_through(placement)
        walked_plans = {plan.name: plan for group in walked for plan in group.plans}
        chosen = self.choose_options(placement, price_of_time)
        chosen += [awq_choice(placement, group) for group in walked if group.transform]
        grids = quantizer_grids(placement, self._target, chosen)
        contexts = layer_contexts(placement, chosen, grids)

        def layer_plan(placed: PlacedLayer) -> LayerPlan:
            return walked_plans.get(placed.name) or self._layer_plan(placed, contexts[placed.name])

        large = [placed for placed in placement.layers.values() if _is_large(placed)]
        others = [placed for placed in placement.layers.values() if not _is_large(placed)]
        plans = parallel_map(layer_plan, others, "Rounding weights")
        release_memory()
        with one_blas_thread():
            plans += map(layer_plan, track(large, "Rounding large weights", len(large)) if large else ())
        by_name = {plan.name: plan for plan in plans}
        layers = [by_name[name] for name in placement.layers]
        return assemble(placement, self._target, self._rules, chosen, grids, contexts, layers)

    def choose_options(self, placement: Placement, price_of_time: float) -> list[Chosen]:
        """Each group of quantizers, with its cheapest option."""
        walked_names = {placed.name for placed in layers_to_walk(placement)} if self._walk else set()
        groups = find_groups(placement, self._target, self._stats, walked_names)
        modeller = Modeller(placement, self.estimates)

        def options(group: Group) -> list[RangeOption]:
            key = _group_key(placement, group)
            if key not in self._options:
                self._options[key] = options_for(group, modeller, self._target, self._stats, self.clock)
            return self._options[key]

        all_options = parallel_map(options, groups, "Choosing ranges")
        return [(group, cheapest(found, price_of_time)) for group, found in zip(groups, all_options, strict=True)]

    def _layer_plan(self, placed: PlacedLayer, context: LayerContext) -> LayerPlan:
        input_scale = float(context.input_grid.scale) if context.input_grid else None
        transforms = context.input_transform, context.output_transform  # of cached options, so equal ones are the same
        key = placed.name, placed.mode, placed.scheme, placed.reason, transforms, input_scale, context.per_row
        if key not in self._layer_plans:
            sample = row_samples(self._stats).get(placed.layer.view) if placed.layer.view else None
            self._layer_plans[key] = solve_layer(self._target, placed, context, sample)
        return self._layer_plans[key]

    def forget_other_walk(self, placement: Placement) -> None:
        """Make the next plan walk again, unless the last walk had just this placement's layers."""
        if self._walked_names != {placed.name for placed in layers_to_walk(placement)}:
            self._walked_names = set()

    def _walk_through(self, placement: Placement) -> list[LowBitGroup]:
        """A walk serves every later plan that leaves no further layers below 8 bits.

        Its codes then make up for errors that are gone. That is good enough to search with, but not to ship.
        """
        layers = layers_to_walk(placement)
        if self._walk is None or not layers:
            return []
        names = {placed.name for placed in layers}
        if not names <= self._walked_names:
            self._walked = self._walk(layers)
            self._walked_names = names
        groups = []
        for group in self._walked:
            plans = tuple(plan for plan in group.plans if plan.name in names)
            if plans:
                groups.append(replace(group, layers=tuple(placement.layers[plan.name] for plan in plans), plans=plans))
        return groups


def _is_large(placed: PlacedLayer) -> bool:
    """Rounding holds several copies of the weight and of the sampled rows, so such layers are taken one at a time."""
    layer = placed.layer
    return max(layer.size, DEFAULT_ROWS * layer.columns * layer.groups) > _LARGE_LAYER


def _group_key(placement: Placement, group: Group) -> Hashable:
    """All that a group's options depend on, and that differs between placements."""
    quantizers = tuple(
        (each.tensor, each.scheme, each.consumers, each.range_from, each.fixed, placement.quantizers.is_shared(each))
        for each in group.quantizers
    )
    layers = tuple((placed.name, placed.mode, placed.scheme) for placed in group.layers)
    return quantizers, layers, group.rescalable, group.region.tensors if group.region else None
