"""From a placement and statistics to a plan."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from calibrant.numerics import Grid, Scheme
from calibrant.parallel import parallel_map
from calibrant.planning.placement import PlacedLayer, Placement, Quantizer
from calibrant.planning.plan import ActivationPlan, ConstantPlan, LayerPlan, Plan, Rescaling, TablePlan
from calibrant.planning.ranges import Site, find_sites, solve_site
from calibrant.planning.recipe import Recipe
from calibrant.planning.weights import Surroundings, solve_layer
from calibrant.stats import Statistics

_TABLE_SCHEME = Scheme("int8", symmetric=True, granularity="channel", narrow=True)


def solve(
    placement: Placement,
    recipe: Recipe,
    stats: Statistics,
    solved: Mapping[str, LayerPlan] | None = None,
    solved_sites: list[Site] | None = None,
) -> Plan:
    """`solved` layers, and the sites that rescale their inputs, are taken as they are."""
    sites = find_sites(placement, stats)
    parallel_map(lambda site: solve_site(placement, stats, site), sites, "Choosing ranges")
    plan = Plan(placement.network.fingerprint, placement.target.name, recipe._document())
    around: dict[str, Surroundings] = defaultdict(Surroundings)
    grids = _grids(placement, sites)
    for site in sites + (solved_sites or []):
        _apply(placement, site, grids, plan, around)
    for name, placed in placement.layers.items():
        if quantizer := placement.feeding(placed.layer.op, placed.layer.input):
            around[name].input_grid = grids[quantizer]

    def layer_plan(placed: PlacedLayer) -> LayerPlan:
        name, sample = placed.layer.name, stats._channels.get(placed.layer.view)  # type: ignore[arg-type]
        return (solved or {}).get(name) or solve_layer(placement, placed, around.get(name, Surroundings()), sample)

    plan.layers = parallel_map(layer_plan, list(placement.layers.values()), "Rounding weights")
    plan.layers += [LayerPlan(name, kind, "float", reason) for name, (kind, reason) in placement.left_float.items()]
    plan.tables = [_table(placement, name, plan, around) for name in placement.tables]
    for op, index, scheme in placement.operands:
        output = placement.feeding(op, placement.network.after_activation(op.outputs[0]))
        borrowed = output and op.kind in placement.target.passes_grid_back and output.tensor == op.outputs[0]
        values, floor = placement.network.constants[op.inputs[index]].read(), _floor(placement, scheme)
        grid = grids[output] if output and borrowed else scheme.fit(values, floor)
        plan.constants.append(ConstantPlan(op.name, index, grid=grid))
    return plan


def _floor(placement: Placement, scheme: Scheme) -> float:
    return placement.target.min_scales.get(scheme.dtype, 0.0)


def _grids(placement: Placement, sites: list[Site]) -> dict[Quantizer, Grid]:
    ranges = {quantizer: ends for site in sites for quantizer, ends in site.ranges.items()}
    rescaled = {
        q for site in sites if site.rows or (site.gain is not None and not site.region) for q in site.quantizers
    }
    grids = {}
    for quantizer in placement.quantizers.values():
        scheme = quantizer.scheme
        if quantizer.fixed:
            grids[quantizer] = Grid(
                scheme, np.array(quantizer.fixed[0], np.float32), np.array(quantizer.fixed[1], np.int32)
            )
            continue
        leader = placement.quantizers.get((quantizer.source, scheme.dtype))
        low, high = ranges[leader if leader in ranges and leader and leader.source == quantizer.source else quantizer]
        # A runtime drops a Relu or Clip only if the grid stays within its bounds.
        ceiling = placement.network.ceiling(placement.network.producer.get(quantizer.source))
        if ceiling and quantizer not in rescaled:
            low, high = 0.0, min(high, ceiling)
        grids[quantizer] = scheme.grid(low, high, _floor(placement, scheme))
    return grids


def _apply(
    placement: Placement, site: Site, grids: Mapping[Quantizer, Grid], plan: Plan, around: Mapping[str, Surroundings]
) -> None:
    """Record a site's quantizers, and put its gains where they belong."""
    gain, shift, region = site.gain, site.shift, site.region
    added: dict[str, Any] = {}
    if gain is not None and not site.folds:
        layer = site.layers[0].layer
        shape = (-1,) + (1,) * (len(layer.weight.shape) - 2)
        added = {"gain": gain.reshape(shape), "shift": None if shift is None else shift.reshape(shape)}
        added["restored"] = region is not None
    if site.rows:
        added |= {"row_floor": site.rows.floor, "row_magnitudes": site.rows.low == -1}
        for sink in site.sinks:
            around[sink.layer.name].per_row = True
    for q in site.quantizers:
        reason = (
            "fixed by the target" if q.fixed else site.reason if q.source == q.tensor else f"shared with {q.source}"
        )
        plan.activations.append(ActivationPlan(q.tensor, grids[q], q.readers, reason, **added))
    if gain is None:
        return
    if not site.quantizers and not region:
        readers = [sink.layer.name for sink in site.sinks]
        plan.activations.append(ActivationPlan(site.sinks[0].layer.input, None, readers, site.reason, **added))
    for sink in site.sinks:
        around[sink.layer.name].input_gain, around[sink.layer.name].input_shift = gain, shift
    if region:
        for source in region.sources:
            around[source.layer.name].output_gain, around[source.layer.name].output_shift = gain, shift
        for slots, moved in ((region.scales, None), (region.offsets, shift)):
            for op, index in slots:
                values = placement.network.constants[op.inputs[index]].read() - (0 if moved is None else moved)
                plan.constants.append(ConstantPlan(op.name, index, values * gain))
        inner = [tensor for tensor in region.tensors if tensor not in placement.network.returned]
        plan.rescalings.append(Rescaling(inner, region.axis, gain, shift))


def _table(placement: Placement, name: str, plan: Plan, around: Mapping[str, Surroundings]) -> TablePlan:
    if tied := placement.tied_layer(name):
        grid = next(layer.grid for layer in plan.layers if layer.name == tied.layer.name)
        nearby = around[tied.layer.name]
        if grid and grid.scheme == _TABLE_SCHEME and nearby.output_gain is None:
            return TablePlan(name, layer=tied.layer.name, gain=nearby.input_gain)
    values = placement.network.constants[name].read()
    # Columns differ in size too, and a factor for each costs next to nothing.
    gain = np.sqrt(np.einsum("rc,rc->c", values, values) / len(values))
    gain = np.maximum(gain / (np.median(gain) or 1), 1).astype(np.float32) if math.isfinite(gain.sum()) else None
    values = values if gain is None else values / gain
    grid = _TABLE_SCHEME.fit(values)
    return TablePlan(name, grid, grid.quantize(values), gain=gain)
