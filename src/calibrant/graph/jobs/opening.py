"""Opens whatever the user gave as a model or as statistics."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calibrant.backends.model import Model, Original, Prepared, Providers, Stored
from calibrant.core.stats import Statistics
from calibrant.core.stats.tensorrt_cache import CalibrationCache, looks_like_cache
from calibrant.data import Data
from calibrant.errors import CalibrantError, warn
from calibrant.graph.jobs.backend import backend_of, load_model
from calibrant.graph.jobs.folders import open_folder
from calibrant.graph.jobs.seq2seq import open_seq2seq
from calibrant.graph.planning.plan import Plan
from calibrant.hub import ModelFolder, find_folder, names_folder
from calibrant.hub.finding import is_quantized_checkpoint
from calibrant.support.archive import archive_kind

_LISTED_NAMES = 10


@dataclass(frozen=True, eq=False)
class OpenedModel:
    """The user's model, opened, with the data as that model takes it.

    Attributes:
        stored: The model.
        data: Completed from the model's folder, or flattened for a module's export.
        evaluation: Likewise, the data to verify on.
        original: Runs the PyTorch module that `stored` was exported from.
        folder: The folder that it came from. A checkpoint's export is deleted with it.
        task: The task that the folder's config implies.
    """

    stored: Stored
    data: Data | None = None
    evaluation: Data | None = None
    original: Original | None = None
    folder: ModelFolder | None = None
    task: str | None = None


def open_model(model: Any, data: Data | None = None, evaluation: Data | None = None) -> OpenedModel:
    """Open a file, a folder, a Hub name, a model in memory or a PyTorch module."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(model, torch.nn.Module):
        return _open_module(model, data, evaluation)
    if names_folder(model):
        opened = open_folder(model, data, evaluation)
        stored = opened.graph or open_seq2seq(opened)
        return OpenedModel(stored, opened.data, opened.evaluation, folder=opened.folder, task=opened.task)
    return OpenedModel(load_model(model), data, evaluation)


def _open_module(module: Any, data: Data | None, evaluation: Data | None) -> OpenedModel:
    """Exporting reads some of the data. The data that is returned can still be read whole."""
    from calibrant.backends.torch.export import export

    if data:
        stored, data, original = export(module, data)
        return OpenedModel(stored, data, original.flat_data(evaluation) if evaluation else None, original)
    if evaluation:
        stored, evaluation, original = export(module, evaluation)
        return OpenedModel(stored, None, evaluation, original)
    raise CalibrantError("A PyTorch module is exported by running it, which needs samples. Pass data.")


def input_files_of(model: Any) -> Sequence[Path]:
    """The files of a model that is named by a path or on the Hub, which no output may replace."""
    if names_folder(model):
        return find_folder(model).files
    return [Path(model)] if is_quantized_checkpoint(model) else load_model(model).files


def prepare_for(loaded: Stored, providers: Providers, fingerprint: str | None) -> Prepared:
    """Prepare a model for the statistics, checkpoint or plan that has this fingerprint, if there is one.

    A fingerprint of another model is ignored here. `check_statistics` and `check_plan` refuse it.
    """
    return backend_of(loaded).prepare(loaded, providers, fingerprint)


def open_statistics(stats: Any) -> Statistics:
    """Statistics from themselves, a TensorRT cache, or the path of either."""
    if isinstance(stats, str | os.PathLike):
        if archive_kind(stats) is None and looks_like_cache(stats):
            return CalibrationCache.load(stats).to_statistics()
        return Statistics.load(stats)
    if isinstance(stats, CalibrationCache):
        return stats.to_statistics()
    if not isinstance(stats, Statistics):
        raise CalibrantError(f"stats must be Statistics or the path of a .calib file, not {type(stats).__name__}.")
    return stats


def check_statistics(stats: Statistics, prepared: Prepared) -> None:
    """Refuse another model's statistics. Those without a fingerprint, such as a cache's, are matched by tensor name."""
    if not stats.fingerprint:
        _check_names(stats, prepared)
    elif stats.fingerprint != prepared.network.fingerprint:
        raise CalibrantError(
            f"The statistics come from another model or other weights than {prepared.name}. Calibrate it again."
        )


def _check_names(stats: Statistics, model: Prepared) -> None:
    network = model.network
    known = {*network.inputs, *network.producer, *network.constants, *model.folded_away}
    unknown = [tensor for tensor in stats if tensor not in known]
    if not unknown:
        return
    listed = ", ".join(map(repr, unknown[:_LISTED_NAMES]))
    if len(unknown) > _LISTED_NAMES:
        listed += f" and {len(unknown) - _LISTED_NAMES} more"
    if len(unknown) == len(stats):
        raise CalibrantError(
            f"No name in the statistics is a tensor of {model.name}: {listed}. Check that they belong together."
        )
    warn(f"{len(unknown)} of {len(stats)} names in the statistics match no tensor of {model.name}: {listed}.")


def check_plan(plan: Plan, model: Model[Any]) -> None:
    """Refuse another model's plan."""
    if plan.fingerprint != model.network.fingerprint:
        raise CalibrantError(f"The plan was made for another model than {model.name}. Quantize it with data.")
