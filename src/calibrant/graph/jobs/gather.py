"""Gets a planner what it needs from the data: statistics, and the batches for the walk."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

from calibrant.backends.model import Prepared
from calibrant.core.stats import Statistics
from calibrant.data import Data
from calibrant.data.signatures import by_signature
from calibrant.data.split import Split, Splitter, skimmed_batches
from calibrant.data.streams import is_stream
from calibrant.errors import CalibrantError, some_names, warn
from calibrant.evaluate.budget import Budget
from calibrant.graph.gradients.probe import Prober
from calibrant.graph.jobs.backend import as_given
from calibrant.graph.jobs.collect import Compute, collect
from calibrant.graph.jobs.data_checks import warn_about_data
from calibrant.graph.jobs.walk import walk, walk_share
from calibrant.graph.planning.needs import layers_to_walk, needs_of
from calibrant.graph.planning.placement import Placement
from calibrant.graph.planning.planner import Planner


@dataclass(frozen=True)
class Gathered:
    planner: Planner
    stats: Statistics | None  # None if none were needed
    split: Split


def gather(
    model: Prepared,
    planner: Planner,
    data: Data | None,
    stats: Statistics | None,
    compute: Compute,
    *,
    keep: bool,
    hold_out: bool,
    budget: Budget,
) -> Gathered:
    """Take the statistics given, or collect what the recipe needs. The data is read once.

    `keep` keeps some batches to run the quantized model on, and `hold_out` keeps others away from calibration.
    """
    placement = planner.place()
    if data is None and stats is None:
        _check_without_data(placement)
        return Gathered(planner.without_data(), None, Split())

    can_walk = not is_stream(model.inputs)  # the walk runs single calls, which know no state
    walked = layers_to_walk(placement) if data and can_walk else []
    may_be_walked = [placed.layer for placed in walked]
    if budget.max_bytes is not None and can_walk:
        may_be_walked = [placed.layer for placed in placement.layers.values() if placed.layer.is_linear]
    share = walk_share(model.network, may_be_walked) if may_be_walked else None
    splitter = Splitter(keep, hold_out, share, for_budget=budget.needs_samples)
    needs = needs_of(placement, walked)
    if data and stats is None and (needs.tensors or budget or model.network.signatures):
        has_choices = budget or any(quantizer.settings.is_auto for quantizer in placement.quantizers)
        prober = prober_for(model, needs.tensors) if has_choices else None
        stats = collect(model, data, needs, compute, splitter=splitter, prober=prober)
    elif data and (keep or share):
        splitter.skim(skimmed_batches(data, model.inputs, splitter.must_see))
    split = splitter.split()

    if stats is not None:
        warn_about_data(stats, model.network.inputs, split.held_out)
        _warn_of_missing_ranges(placement, stats)
        planner = planner.with_statistics(stats)
    if split.walking:
        planner = replace(planner, walk=partial(walk, model, batches=split.walking))
    return Gathered(planner, stats, split)


def prober_for(model: Prepared, tensors: Collection[str]) -> Prober:
    return Prober(model.network, as_given(model.loaded).metadata, by_signature(model.inputs)[""], tensors)


def _check_without_data(placement: Placement) -> None:
    if placement.quantizers:
        raise CalibrantError(
            "Quantizing activations needs samples. Give --data or --stats, or --activations none or dynamic."
        )


def _warn_of_missing_ranges(placement: Placement, stats: Statistics) -> None:
    """Statistics from another tool, which have no fingerprint, may lack tensors."""
    missing = sorted({quantizer.tensor for quantizer in placement.quantizers} - stats.keys())
    if missing and not stats.fingerprint:
        warn(f"The statistics have no range for {some_names(missing)}, so what reads them stays float.")
