"""Takes a graph's layers below 8 bits through the walk."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from calibrant.backends.model import Model
from calibrant.core.network.graph import Network
from calibrant.core.network.layers import Layer
from calibrant.data import Batch
from calibrant.errors import some_names, warn
from calibrant.flow.gram import GroupInput, Pair
from calibrant.flow.spill import Activations
from calibrant.flow.walk import Section, Stream, rows_to_walk, temporary_store, walk_through
from calibrant.graph.planning.placement import PlacedLayer
from calibrant.graph.planning.weights import LowBitGroup, solve_low_bit_group
from calibrant.support.progress import track


def walk(model: Model[Any], layers: Sequence[PlacedLayer], batches: Sequence[Batch]) -> list[LowBitGroup]:
    """Solve these linear layers. Those that the data does not reach are left out, with a warning."""
    placed_by_name = {placed.name: placed for placed in layers}
    solved: list[LowBitGroup] = []

    def solve(section: Section, pairs: Sequence[Pair]) -> Mapping[str, np.ndarray]:
        group = section.next_layers
        gram = GroupInput(model.network, group, pairs).gram() if group else None
        if gram is None:
            return {layer.name: layer.matrix() for layer in group}
        solved.append(solve_low_bit_group([placed_by_name[layer.name] for layer in group], gram))
        return dict(_rounded_matrices(solved[-1]))

    with temporary_store() as store:
        streams = [Stream(batch, Activations(store, batch.feed), Activations(store, batch.feed)) for batch in batches]
        sections = model.sections([placed.layer for placed in layers], batches)
        walk_through(track(sections, "Rounding groups of layers"), streams, solve)

    reached = {placed.name for group in solved for placed in group.layers}
    if missed := [placed.name for placed in layers if placed.name not in reached]:
        warn(
            f"The data gave no input to {some_names(missed)}, so those weights are rounded to nearest. "
            "Give samples that reach them, or a rule with int8 weights for them."
        )
    return solved


def walk_share(network: Network, layers: Sequence[Layer]) -> Callable[[Batch], float]:
    """Tells what share a batch gives of the rows that are worth walking with."""
    widest = max(layers, key=lambda layer: layer.columns)
    return lambda batch: _rows(batch, network.shapes.get(widest.input)) / rows_to_walk(widest.columns)


def _rows(batch: Batch, input_shape: tuple[int | None, ...] | None) -> int:
    """Roughly, the rows that a batch gives a layer whose input has this shape."""
    first = batch.feed.get("input_ids", next(iter(batch.feed.values())))
    if first.dtype.kind in "iu" and first.ndim == 2:
        return first.size  # tokens
    if input_shape is not None and None not in input_shape[1:-1]:
        return batch.record.samples * math.prod(size or 1 for size in input_shape[1:-1])
    return math.prod(first.shape[:-1])


def _rounded_matrices(group: LowBitGroup) -> Iterator[tuple[str, np.ndarray]]:
    """Each layer's matrix as it now computes, on the input as it was before AWQ's gains."""
    for plan in group.plans:
        assert plan.grid and plan.codes is not None
        matrix = plan.grid.dequantize(plan.codes)
        if group.transform:
            matrix *= group.transform.gain
        yield plan.name, matrix
