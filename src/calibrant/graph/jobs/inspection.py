"""What is in a file: statistics, a plan, a TensorRT cache or a model."""

from collections import Counter
from typing import Any

from calibrant.core.network.weighted import weighted_nodes
from calibrant.core.stats import ActivationStats, Statistics, row_samples
from calibrant.core.stats.tensorrt_cache import LARGEST_CODE, CalibrationCache, looks_like_cache
from calibrant.graph.jobs.backend import as_given, backend_of
from calibrant.graph.jobs.opening import open_model
from calibrant.graph.planning.plan import Plan
from calibrant.hub import names_folder
from calibrant.support.archive import archive_kind
from calibrant.support.files import PathLike


def inspect_file(path: PathLike) -> dict[str, Any]:
    """Describe a file as plain values and lists of records. A damaged one is reported as the kind its suffix says."""
    if names_folder(path):
        return _model(path)
    kind = archive_kind(path)
    if kind == "plan":
        return {"kind": kind, **Plan.load(path).to_dict()}
    if kind or str(path).lower().endswith(".calib"):
        return _statistics(Statistics.load(path))
    if looks_like_cache(path) or str(path).lower().endswith(".cache"):
        return _cache(CalibrationCache.load(path))
    return _model(path)


def _cache(cache: CalibrationCache) -> dict[str, Any]:
    tensors = [{"name": name, "scale": scale, "max": scale * LARGEST_CODE} for name, scale in cache.items()]
    return {"kind": "tensorrt cache", "header": cache.header, "algorithm": cache.algorithm.name, "tensors": tensors}


def _statistics(stats: Statistics) -> dict[str, Any]:
    return {
        "kind": "statistics",
        "fingerprint": stats.fingerprint,
        "batches": len(stats.batches),
        "samples": sum(batch.samples for batch in stats.batches),
        "rows_of_data_kept": sum(channels.sampled for channels in row_samples(stats).values()),
        "tensors": [{"name": name, **_figures(seen)} for name, seen in stats.items()],
    }


def _figures(seen: ActivationStats) -> dict[str, Any]:
    values = {"min": seen.min_val, "max": seen.max_val, "mean": seen.mean(), "std": seen.variance() ** 0.5}
    finite = values if seen.count else dict.fromkeys(values, None)
    return {"count": seen.count, **finite, "nan": seen.nan_count, "inf": seen.inf_count}


def _model(path: PathLike) -> dict[str, Any]:
    source = open_model(path)
    loaded = source.stored
    network = as_given(loaded).network
    return {
        "kind": "model",
        "bytes": loaded.size,
        **backend_of(loaded).versions(loaded),
        "operators": dict(Counter(op.kind for op in network.ops).most_common()),
        "inputs": [{"name": spec.name, "dtype": spec.dtype.name, "shape": spec.shape} for spec in loaded.specs],
        "outputs": [{"name": name, "shape": network.shapes.get(name)} for name in network.outputs],
        "layers": [
            {
                "name": node.op.name,
                "op": node.kind,
                "weight": node.weight,
                "shape": network.constants[node.weight].shape,
                "quantized": node.weight_quantized,
            }
            for node in weighted_nodes(network)
        ],
    }
