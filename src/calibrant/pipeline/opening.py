"""Opens whatever the user gave as a model or as statistics."""

from __future__ import annotations

import os
import sys
from typing import Any

from calibrant.archive import archive_kind
from calibrant.backends.model import Model, Run
from calibrant.backends.onnx.load import LoadedModel, load
from calibrant.data import Data
from calibrant.errors import CalibrantError, warn
from calibrant.planning.plan import Plan
from calibrant.stats import Statistics
from calibrant.stats.tensorrt_cache import CalibrationCache, looks_like_cache


def open_model(model: Any, data: Data | None) -> tuple[LoadedModel, Data | None, Run | None]:
    """A PyTorch module is exported; it then comes with data that can still be read whole, and a way to run it."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        return load(model), data, None
    if data is None:
        raise CalibrantError("A PyTorch module is exported by running it, which needs samples. Pass data.")
    from calibrant.backends.torch.export import export

    return export(model, data)


def open_statistics(stats: Any) -> Statistics:
    if isinstance(stats, str | os.PathLike):
        if archive_kind(stats) is None and looks_like_cache(stats):
            return CalibrationCache.load(stats).to_statistics()
        return Statistics.load(stats)
    if isinstance(stats, CalibrationCache):
        return stats.to_statistics()
    if not isinstance(stats, Statistics):
        raise CalibrantError(f"stats must be Statistics or the path of a .calib file, not {type(stats).__name__}.")
    return stats


def check_statistics(stats: Statistics, prepared: Model[Any]) -> None:
    """Those without a fingerprint, such as a TensorRT cache's, are matched by tensor name."""
    network, name = prepared.network, prepared.name
    if stats.fingerprint and stats.fingerprint != network.fingerprint:
        raise CalibrantError(
            f"The statistics come from another model or other weights than {name}. Calibrate it again."
        )
    unknown = [
        tensor
        for tensor in stats
        if not (tensor in network.producer or tensor in network.inputs or tensor in network.constants)
    ]
    if stats.fingerprint or not unknown:
        return
    listed = ", ".join(map(repr, unknown[:10])) + (f" and {len(unknown) - 10} more" if unknown[10:] else "")
    if len(unknown) == len(stats):
        raise CalibrantError(
            f"No name in the statistics is a tensor of {name}: {listed}. Check that they belong together."
        )
    warn(f"{len(unknown)} of {len(stats)} names in the statistics match no tensor of {name}: {listed}.")


def check_plan(plan: Plan, model: Model[Any]) -> None:
    if plan.fingerprint != model.network.fingerprint:
        raise CalibrantError(f"The plan was made for another model than {model.name}. Quantize it with data.")
