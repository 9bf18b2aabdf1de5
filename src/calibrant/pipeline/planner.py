"""Makes plans for one model, recipe and target, from statistics that are collected once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from calibrant.data import Batch, Data, batches
from calibrant.data.batches import enough_for_grams
from calibrant.errors import CalibrantError, warn
from calibrant.graph.emit import emit
from calibrant.graph.load import Source
from calibrant.graph.prepare import Prepared
from calibrant.pipeline.collect import Compute, collect
from calibrant.pipeline.low_bit import layers_needing_grams, solve_in_order
from calibrant.pipeline.samples import Samples, warn_about_data
from calibrant.planning import needs
from calibrant.planning.place import place
from calibrant.planning.placement import Placement
from calibrant.planning.plan import Plan
from calibrant.planning.recipe import Recipe, Rule
from calibrant.planning.solve import solve
from calibrant.planning.targets import Target
from calibrant.stats import Statistics


class Planner:
    def __init__(self, prepared: Prepared, recipe: Recipe, target: Target, compute: Compute) -> None:
        self.prepared, self.recipe, self.target, self._compute = prepared, recipe, target, compute
        self.stats: Statistics | None = None
        self._unusable: dict[str, str] = {}
        self._unusable = needs.unusable_constants(prepared.network, self.place())
        self._gram_batches: Sequence[Batch] = ()

    def place(self, moved: Mapping[str, Rule] | None = None) -> Placement:
        return place(self.prepared.network, self.recipe, self.target, self._unusable, moved)

    def gather(self, data: Data | None, stats: Statistics | None, samples: Samples) -> None:
        """Take the statistics given, or collect what the recipe needs."""
        placement, specs = self.place(), self.prepared.source.specs
        by_gram = layers_needing_grams(placement) if data else []
        if data and by_gram:
            widest = max(placed.layer.columns for placed in by_gram)
            stream = batches(data, specs)
            self._gram_batches = enough_for_grams(samples.sift(stream), widest)
            samples.top_up(stream)
        views = needs.views_needed(placement) - {placed.layer.view for placed in by_gram}
        tensors = {quantizer.tensor for quantizer in placement.quantizers.values()} | {view.tensor for view in views}
        if stats is None and data and tensors:
            again = Data([batch.feed for batch in self._gram_batches])
            stats = collect(
                self.prepared,
                again if by_gram else data,
                tensors,
                views,
                self._compute,
                samples=None if by_gram else samples,
            )
            warn_about_data(stats, self.prepared.network.inputs, samples.held_out)
        elif stats is not None:
            warn_about_data(stats, self.prepared.network.inputs)
            needs.require_rows(placement, stats)
        elif placement.quantizers:
            raise CalibrantError(
                "Quantizing activations needs samples. Give --data or --stats, or --activations none or dynamic."
            )
        if data is None and stats is None:
            _warn_of_blind_heads(placement)
        if data and not samples.count:  # none of it had to be observed
            samples.set_aside(batches(data, specs))
        self.stats = stats
        if stats is not None:
            unusable = needs.unusable_tensors(placement, stats)
            self._unusable |= unusable
            if not stats.fingerprint:
                _report_missing(name for name in unusable if name not in stats)

    def plan(self, moved: Mapping[str, Rule] | None = None, rough: bool = False) -> Plan:
        """A `rough` plan skips the passes over the data that weights below 8 bits get."""
        placement = self.place(moved)
        ordered = self._gram_batches and not rough
        solved = (
            solve_in_order(self.prepared, placement, self._gram_batches, self._compute.providers)
            if ordered
            else ({}, [])
        )
        return solve(placement, self.recipe, self.stats or Statistics(), *solved)

    def emit(self, plan: Plan) -> Source:
        return Source(emit(self.prepared, plan, self.target), "the quantized model")


def _warn_of_blind_heads(placement: Placement) -> None:
    for placed in filter(None, map(placement.tied_layer, placement.tables)):
        if placed.scheme and placed.scheme.format.bits < 8:
            warn(
                f"{placed.layer.name} is a tied head, and rounding one to 4 bits without data can ruin a model. "
                "Give --data, or a rule with int8 weights for it."
            )


def _report_missing(names: Iterable[str]) -> None:
    if missing := sorted(names):
        listed = ", ".join(map(repr, missing[:10])) + (f" and {len(missing) - 10} more" if missing[10:] else "")
        warn(f"The statistics have no range for {listed}, so what reads them stays float.")
