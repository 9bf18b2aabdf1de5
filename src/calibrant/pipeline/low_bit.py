"""Solves weights below 8 bits one group of layers at a time, from the input to the output.

The float model and the one quantized so far run side by side, so each group can make up for the errors before it.
Only one group's Gram matrices, and the activations at one cut, are in memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np
import onnx

from calibrant.algorithms.low_bit import input_gain
from calibrant.data import Batch, Feed
from calibrant.errors import warn
from calibrant.graph.prepare import Prepared
from calibrant.graph.save import staging
from calibrant.graph.segments import Segment, split
from calibrant.parallel import one_blas_thread, parallel_map
from calibrant.planning.network import Network
from calibrant.planning.placement import PlacedLayer, Placement
from calibrant.planning.plan import LayerPlan
from calibrant.planning.ranges import Site
from calibrant.planning.regions import find_region
from calibrant.planning.weights import solve_low_bit_layer
from calibrant.progress import track
from calibrant.runtime.session import Providers, Session, release_pool
from calibrant.stats import GramStats

MEMORY_BUDGET = 2 << 30  # bytes of activations
_PARTS = 2  # fixed, so that sums do not depend on the number of cores
_ROWS_AT_ONCE = 2560

Streams = tuple[Feed, Feed]  # one batch's live tensors in the float model, and in the quantized one


def layers_needing_grams(placement: Placement) -> list[PlacedLayer]:
    return [
        placed
        for placed in placement.layers.values()
        if placed.scheme and placed.scheme.format.bits < 8 and placed.settings.method == "auto"
        if placed.layer.is_linear
        and placed.layer.op.scope == 0
        and len(placement.network.readers[placed.layer.weight_name]) == 1
    ]


def solve_in_order(
    prepared: Prepared, placement: Placement, batches: Sequence[Batch], providers: Providers
) -> tuple[dict[str, LayerPlan], list[Site]]:
    groups: dict[str, list[PlacedLayer]] = {}
    for placed in layers_needing_grams(placement):
        groups.setdefault(placed.layer.input, []).append(placed)
    solved: dict[str, LayerPlan] = {}
    sites: list[Site] = []
    weights: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    streams: list[Streams] = [(batch.feed, batch.feed) for batch in batches]
    with staging() as stage, one_blas_thread():
        segments = _segments(stage.skeleton(prepared.model), list(groups.values()))
        for segment in track(segments, "Rounding groups of layers", len(segments)):
            for tensor in [name for name in segment.inputs if name in groups and name in streams[0][0]]:
                group = groups.pop(tensor)
                site, plans = _solve_group(placement, group, streams)
                sites += [site] * (site.gain is not None)
                solved |= {plan.name: plan for plan in plans}
                for placed in group if groups else ():
                    weights[placed.layer.weight_name] = _both_weights(placed, solved[placed.layer.name], site)
            if not groups or any(p.layer.weight_name in segment.inputs for group in groups.values() for p in group):
                break  # done; or a value of unknown type prevents the next cut, and the rest is rounded to nearest
            session = Session.of(
                segment.model, prepared.source.name, stage, providers=providers, level="none", threads=1, pooled=True
            )
            fed = {name: weights.pop(name) for name in segment.inputs if name in weights}
            streams = _within_budget(_advance(session, segment, streams, fed))
    streams.clear()
    release_pool()
    return solved, sites


def _segments(skeleton: onnx.ModelProto, groups: list[list[PlacedLayer]]) -> list[Segment]:
    """Each starts with a group's first layer. The groups' weights are inputs, so one session serves both models."""
    graph = skeleton.graph
    weights = {placed.layer.weight_name for group in groups for placed in group}
    for index in reversed(range(len(graph.initializer))):
        if (tensor := graph.initializer[index]).name in weights:
            graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            del graph.initializer[index]
    firsts = {group[0].layer.name for group in groups}
    return split(skeleton, {index for index, node in enumerate(graph.node) if node.name in firsts}, ())


def _advance(
    session: Session, segment: Segment, streams: list[Streams], weights: dict[str, tuple[np.ndarray, np.ndarray]]
) -> list[Streams]:
    def step(index: int) -> None:
        results = []
        for side, live in enumerate(streams[index]):
            fetched = session.run(live | {name: both[side] for name, both in weights.items()}, f"batch {index}")
            results.append({name: value for name, value in (live | fetched).items() if name in segment.kept})
        streams[index] = results[0], results[1]

    parallel_map(step, range(len(streams)))
    return streams


def _within_budget(streams: list[Streams]) -> list[Streams]:
    sizes = np.cumsum([sum(value.nbytes for live in pair for value in live.values()) for pair in streams])
    fitting = max(int(np.searchsorted(sizes, MEMORY_BUDGET, side="right")), 1)
    if fitting < len(streams):
        warn(f"Only the first {fitting} batches fit the memory budget of {MEMORY_BUDGET >> 20} MiB and are used.")
    return streams[:fitting]


def _solve_group(
    placement: Placement, group: list[PlacedLayer], streams: list[Streams]
) -> tuple[Site, list[LayerPlan]]:
    first = group[0]
    assert first.scheme
    gram = _moments(placement.network, group, streams)
    region = find_region(placement, first)
    folds = region is not None and not region.sources and set(region.sinks) == set(group)
    site = Site([], group, region if folds else None, reason="auto: channels scaled for low-bit weights (AWQ)")
    if all(placed.settings.smoothing for placed in group):
        site.gain = input_gain([placed.layer.matrix() for placed in group], gram, first.scheme)
    return site, parallel_map(lambda placed: solve_low_bit_layer(placed, gram, site.gain), group)


def _moments(network: Network, group: list[PlacedLayer], streams: list[Streams]) -> GramStats:
    layer, alone = group[0].layer, len(group) == 1
    skip = _residual(network, group[0], streams[0][0]) if alone else None
    # Behind a layer that narrows, the error has fewer columns to multiply.
    narrowing = layer.matrix() if alone and layer.outputs * (1 if skip else 2) <= layer.columns else None

    def of_batches(pairs: Sequence[Streams]) -> GramStats:
        rows, error = map(np.concatenate, zip(*(_rows(pair, layer.input) for pair in pairs), strict=True))
        later = np.concatenate([(a[skip] - b[skip]).reshape(-1, layer.outputs) for a, b in pairs]) if skip else None
        if narrowing is None:
            return GramStats.of(rows, error, later)
        return GramStats.of(rows, None, error @ narrowing.T + (0 if later is None else later))

    def of_part(part: Sequence[Streams]) -> GramStats:
        count = max(_ROWS_AT_ONCE * layer.columns // max(part[0][0][layer.input].size, 1), 1)
        return reduce(add, (of_batches(part[at : at + count]) for at in range(0, len(part), count)))

    return reduce(add, parallel_map(of_part, [streams[i::_PARTS] for i in range(min(_PARTS, len(streams)))]))


def _rows(pair: Streams, tensor: str) -> tuple[np.ndarray, np.ndarray]:
    """Those of the quantized model, and their errors."""
    exact, rounded = (live[tensor].reshape(-1, live[tensor].shape[-1]) for live in pair)
    if exact.shape != rounded.shape:  # the models took different paths
        exact = rounded
    return rounded, exact - rounded


def _residual(network: Network, placed: PlacedLayer, live: Feed) -> str | None:
    """The tensor that the layer's output is added to, if it is at hand and of the output's size."""
    layer = placed.layer
    tensor = layer.output
    while (reader := network.only_reader(tensor)) and reader.kind == "Reshape":
        tensor = reader.outputs[0]
    outputs = layer.outputs
    size = live[layer.input].size // layer.columns * outputs
    others = [name for name in reader.inputs if name != tensor] if reader and reader.kind == "Add" else []
    return next(
        (name for name in others if name in live and live[name].shape[-1:] == (outputs,) and live[name].size == size),
        None,
    )


def _both_weights(placed: PlacedLayer, plan: LayerPlan, site: Site) -> tuple[np.ndarray, np.ndarray]:
    assert plan.grid and plan.codes is not None
    rounded = plan.grid.dequantize(plan.codes)
    rounded *= 1 if site.gain is None else site.gain
    return np.ascontiguousarray(placed.layer.weight.read()), np.ascontiguousarray(placed.layer.stored(rounded))
