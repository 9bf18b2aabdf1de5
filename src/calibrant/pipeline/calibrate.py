"""`calibrate`: a model and data in, statistics out."""

from __future__ import annotations

from typing import Any

from calibrant.data import Data
from calibrant.errors import CalibrantError
from calibrant.files import PathLike
from calibrant.graph.prepare import prepare
from calibrant.pipeline.checkpoint import Checkpoint
from calibrant.pipeline.collect import Compute, collect
from calibrant.pipeline.opening import open_model
from calibrant.pipeline.samples import warn_about_data
from calibrant.planning.needs import views_needed
from calibrant.planning.place import place
from calibrant.planning.recipe import Recipe
from calibrant.planning.targets import ONNXRUNTIME
from calibrant.runtime.session import Providers
from calibrant.stats import Statistics
from calibrant.stats.channels import DEFAULT_ROWS


def calibrate(
    model: Any,
    data: Any,
    *,
    batch_size: int | None = None,
    rows: int = DEFAULT_ROWS,
    shard: tuple[int, int] = (1, 1),
    checkpoint: PathLike | None = None,
    resume: bool = False,
    providers: Providers = None,
    workers: int | None = None,
    executor: Any = None,
) -> Statistics:
    """Observe every float activation, so that the statistics serve any target and method.

    `rows` rows of each layer's input are kept for the method "auto". They are pieces of the data; 0 leaves them out.
    `shard=(i, n)` observes every nth batch, starting with the ith, counted from 1. Progress is saved to `checkpoint`,
    and `resume` goes on from there.
    """
    if len(shard) != 2 or not all(type(part) is int for part in shard) or not 1 <= shard[0] <= shard[1]:
        raise CalibrantError(f"A shard is I/N with I from 1 to N, not {'/'.join(map(str, shard))}.")
    compute = Compute(providers, workers, executor)
    source, samples, _ = open_model(model, Data.of(data, batch_size))
    assert samples
    prepared = prepare(source)
    network = prepared.network
    views = views_needed(place(network, Recipe(), ONNXRUNTIME)) if rows else ()
    progress = Checkpoint(checkpoint, Statistics(fingerprint=network.fingerprint, rows=rows), resume)
    stats = collect(prepared, samples, network.floats, views, compute, checkpoint=progress, shard=shard)
    warn_about_data(stats, network.inputs, whole=shard[1] == 1)
    return stats
