"""The walk over blocks: solves weights below 8 bits one group of layers at a time, from the input to the output.

The float model and the one quantized so far run side by side. For each block:

1. Load it, run every batch through it in both models, and free it.
2. Sum the second moments of the input of the layers that follow it, and of the error that has built up there.
3. Solve those layers, so that they make up for some of that error. The next block runs with the result.

One block's weights and one group's Gram matrices are in memory. Activations beyond a budget wait on disk.
"""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from calibrant.backends.model import Block, Model
from calibrant.data import Batch
from calibrant.errors import some_names, warn
from calibrant.network.graph import Network
from calibrant.network.layers import Layer
from calibrant.parallel import one_blas_thread, parallel_map
from calibrant.pipeline.moments import Pair, input_moments
from calibrant.pipeline.spill import Activations, Store
from calibrant.planning.placement import PlacedLayer
from calibrant.planning.weights import LowBitGroup, solve_low_bit_group
from calibrant.progress import track
from calibrant.stats import GramStats

MEMORY_BUDGET = 2 << 30  # bytes of activations

# The rows of input to walk with. Time grows with them, and the benchmark's perplexities barely improve beyond.
_FEWEST_ROWS = 8192
_ROWS_PER_COLUMN = 3


class Stream(NamedTuple):
    """One batch on its way through both models."""

    batch: Batch
    exact: Activations
    rounded: Activations


Solve = Callable[[Sequence[Layer], GramStats | None], Mapping[str, np.ndarray]]
"""Solves a group of layers from the moments of its input, if the data reached it. Gives each layer's new matrix."""


@contextmanager
def temporary_store(memory_budget: int | None = None) -> Iterator[Store]:
    """Room for activations, for as long as the context lasts."""
    with tempfile.TemporaryDirectory(prefix="calibrant-") as folder:
        yield Store(Path(folder), memory_budget or MEMORY_BUDGET)


def walk_through(network: Network, blocks: Iterable[Block], streams: Sequence[Stream], solve: Solve) -> None:
    """Advance the streams through some blocks, and solve the layers that follow each. A later call may go on."""
    newly_rounded: Mapping[str, np.ndarray] = {}
    with one_blas_thread():
        for block in blocks:
            _run_block(block, newly_rounded, streams)
            if block.next_layers:
                pairs = [Pair(stream.exact, stream.rounded) for stream in streams]
                newly_rounded = solve(block.next_layers, input_moments(network, block.next_layers, pairs))


def walk(model: Model[Any], layers: Sequence[PlacedLayer], batches: Sequence[Batch]) -> list[LowBitGroup]:
    """Solve these linear layers. Those that the data does not reach are left out, with a warning."""
    placed_by_name = {placed.name: placed for placed in layers}
    solved: list[LowBitGroup] = []

    def solve(group: Sequence[Layer], gram: GramStats | None) -> Mapping[str, np.ndarray]:
        if gram is None:
            return {layer.name: layer.matrix() for layer in group}
        solved.append(solve_low_bit_group([placed_by_name[layer.name] for layer in group], gram))
        return dict(_rounded_matrices(solved[-1]))

    with temporary_store() as store:
        streams = [Stream(batch, Activations(store, batch.feed), Activations(store, batch.feed)) for batch in batches]
        blocks = model.blocks([placed.layer for placed in layers], batches)
        walk_through(model.network, track(blocks, "Rounding groups of layers"), streams, solve)

    reached = {placed.name for group in solved for placed in group.layers}
    if missed := [placed.name for placed in layers if placed.name not in reached]:
        warn(
            f"The data gave no input to {some_names(missed)}, so those weights are rounded to nearest. "
            "Give samples that reach them, or a rule with int8 weights for them."
        )
    return solved


def rows_to_walk(columns: int) -> int:
    """The rows of input that are worth walking with, if the widest layer has this many columns."""
    return max(_FEWEST_ROWS, _ROWS_PER_COLUMN * columns)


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


def _run_block(block: Block, newly_rounded: Mapping[str, np.ndarray], streams: Sequence[Stream]) -> None:
    with block.load(newly_rounded) as runner:

        def advance(stream: Stream) -> None:
            stream.exact.advance(runner.run_float(stream.exact, stream.batch), block.kept)
            stream.rounded.advance(runner.run_rounded(stream.rounded, stream.batch), block.kept)

        parallel_map(advance, streams)


def _rounded_matrices(group: LowBitGroup) -> Iterator[tuple[str, np.ndarray]]:
    """Each layer's matrix as it now computes, on the input as it was before AWQ's gains."""
    for plan in group.plans:
        assert plan.grid and plan.codes is not None
        matrix = plan.grid.dequantize(plan.codes)
        if group.transform:
            matrix *= group.transform.gain
        yield plan.name, matrix
