"""`calibrate`: a model and data in, statistics out. `merge_files` joins the statistics of shards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from calibrant.backends.model import Providers
from calibrant.core.recipes.rules import RuleSet
from calibrant.core.stats import Collector, Statistics
from calibrant.core.stats.channels import DEFAULT_ROWS
from calibrant.data import Data
from calibrant.errors import CalibrantError
from calibrant.flow.overwriting import protect_inputs
from calibrant.graph.jobs.backend import backend_of
from calibrant.graph.jobs.checkpoint import Checkpoint
from calibrant.graph.jobs.collect import Compute, collect
from calibrant.graph.jobs.data_checks import warn_about_data
from calibrant.graph.jobs.gather import prober_for
from calibrant.graph.jobs.opening import open_model, prepare_for
from calibrant.graph.planning.needs import Needs, needs_of
from calibrant.graph.planning.place import place
from calibrant.graph.targets import as_target
from calibrant.support.archive import check_archive_path
from calibrant.support.files import PathLike, check_outputs
from calibrant.support.progress import track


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
    output: PathLike | None = None,
) -> Statistics:
    """Observe every float activation of a model, so that the statistics serve any target and method.

    Args:
        model: The float model, in any form that `quantize` takes. It is left unchanged.
        data: The samples: a path, an iterable of batches, or `Data`.
        batch_size: Cut or join the data into batches of this many samples.
        rows: Rows of each layer's input to keep for the method "auto". They are pieces of the data; 0 keeps none.
        shard: `(i, n)` observes every nth batch, starting with the ith, counted from 1.
        checkpoint: A file to save progress to, and to go on from if it is there. A run that made it removes it.
        resume: Warn if it is not there.
        providers: ONNX Runtime's execution providers. By default the CPU's.
        workers: Batches observed at once. By default one for each core, up to 8.
        executor: A `concurrent.futures.Executor`, a Dask client or a Dask scheduler's address, to observe on.
        output: Where to save the statistics. The checkpoint is removed once they are there.
    """
    if len(shard) != 2 or not all(type(part) is int for part in shard) or not 1 <= shard[0] <= shard[1]:
        raise CalibrantError(f"A shard is I/N with I from 1 to N, not {'/'.join(map(str, shard))}.")
    compute = Compute(workers, executor)
    progress = Checkpoint(checkpoint, resume)
    source = open_model(model, Data.of(data, batch_size))
    assert source.data
    loaded = source.stored
    check_outputs([checkpoint, output], [])
    protect_inputs([checkpoint, output], [loaded.files, data])
    check_archive_path(output)
    prepared = prepare_for(loaded, providers, progress.fingerprint())
    network = prepared.network
    # The default target quantizes every tensor that any other has rows for.
    target = as_target(backend_of(loaded).default_target(loaded))
    views = needs_of(place(network, RuleSet(), target)).views if rows else frozenset()
    needs = Needs(network.floats | prepared.folded_away, views)
    prober = prober_for(prepared, network.floats) if rows else None
    stats = collect(prepared, source.data, needs, compute, rows=rows, checkpoint=progress, shard=shard, prober=prober)
    warn_about_data(stats, network.inputs, is_shard=shard[1] > 1)
    if output is not None:
        stats.save(output)
    progress.finish(is_saved=output is not None)
    return stats


def merge_files(paths: Sequence[PathLike]) -> Statistics:
    if not paths:
        raise CalibrantError("There is nothing to merge. Name the .calib files.")
    first = Statistics.load(paths[0])
    merged = Collector(first.fingerprint, first.rows)
    merged.absorb(first)
    del first  # the collector has its own copy
    for path in track(paths[1:], "Merging", len(paths) - 1):
        merged.absorb(Statistics.load(path), f"the statistics in {path}")
    return merged.statistics()
