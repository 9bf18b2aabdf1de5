"""From a path or a Hub name to a `ModelFolder`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from calibrant.errors import CalibrantError
from calibrant.hub import layouts
from calibrant.hub.companions import companions_in
from calibrant.hub.download import download_model, is_hub_name, nearby
from calibrant.hub.folder import GraphRole, Layout, ModelFolder
from calibrant.support.files import PathLike, existing_file, suffix_of


def names_folder(model: object) -> bool:
    """Whether `model` is a folder or a name on the Hub, rather than a file or a model in memory."""
    if isinstance(model, ModelFolder):
        return True
    # Unlike Path.is_dir, this also answers for a text that is too long to be a path.
    return isinstance(model, str | os.PathLike) and (os.path.isdir(model) or is_hub_name(model))  # noqa: PTH112


def find_folder(model: PathLike | ModelFolder, *, checkpoint: bool = False) -> ModelFolder:
    """Find a model's folder and recognise its layout. No weights are read, and nothing in the folder is run.

    Args:
        model: A folder, or a name on the Hub. A `ModelFolder` is returned as it is.
        checkpoint: Require safetensors. By default exported graphs are preferred, since they need no PyTorch.
    """
    if isinstance(model, ModelFolder):
        return model
    name = os.fspath(model)
    if not names_folder(model):
        problem = "is a file" if os.path.lexists(name) else "does not exist"
        raise CalibrantError(f"{name} {problem}.{nearby(name)} Give a model's folder, or its name on the Hub.")
    hub_name = name if is_hub_name(name) else None
    path = download_model(name, checkpoint=checkpoint) if hub_name else Path(name)
    layouts.check_modules(path)
    found = ModelFolder(name, path, Layout.ONNX, companions=companions_in(path), hub_name=hub_name)
    if (path / "README.md").is_file():
        found = replace(found, card=path / "README.md")

    if not checkpoint:
        if graph := layouts.genai_graph(path):
            return replace(found, layout=Layout.GENAI, graphs={GraphRole.MODEL: existing_file(path / graph)})
        if graphs := layouts.graphs_in(path):
            return replace(found, graphs=graphs)
    if weights := layouts.weights_in(path):
        existing_file(path / "config.json")
        return replace(found, layout=Layout.CHECKPOINT, weights=weights)
    if not checkpoint and (lone := layouts.lone_graph(path)):
        return replace(found, graphs={GraphRole.MODEL: lone})
    raise _no_model(found, checkpoint)


def _no_model(folder: ModelFolder, checkpoint: bool) -> CalibrantError:
    wanted = "model.safetensors" if checkpoint else "model.onnx or model.safetensors"
    if (folder.path / layouts.ADAPTER_CONFIG).exists():
        return layouts.adapter_refusal(folder.name)
    if not (folder.path / "config.json").exists():
        return CalibrantError(f"{folder.name} holds no {wanted}. Give a model's file, its folder or its Hub name.")
    return CalibrantError(
        f"{folder.name} holds no {wanted}. Pickled weights, such as pytorch_model.bin, can run code and are never "
        "read. If you trust them, load them with transformers and write safetensors with save_pretrained."
    )


def is_quantized_checkpoint(model: Any) -> bool:
    """Whether this is a GGUF file, or a folder whose config says that its safetensors are quantized."""
    if names_folder(model):
        folder = find_folder(model)
        return not folder.graphs and "quantization_config" in folder.config
    return suffix_of(model) == ".gguf"
