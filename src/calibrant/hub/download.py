"""Downloads the files of a model on the Hub that a job needs, and no others, into Hugging Face's cache."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from calibrant.errors import CalibrantError, printable, suggestion
from calibrant.hub import companions, layouts
from calibrant.hub.folder import GraphRole
from calibrant.support.files import PathLike

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)  # "gpt2" or "owner/model"
_FILE_SUFFIXES = (".onnx", ".ort", ".tflite", ".circle", ".gguf", ".safetensors", ".pt", ".pth", ".bin", ".json")
_QUIET_SECONDS = 2


def is_hub_name(given: PathLike) -> bool:
    """Whether this is written as a name on the Hub is, and is not the path of anything here."""
    text = os.fspath(given)
    return bool(_HUB_NAME.fullmatch(text)) and not text.lower().endswith(_FILE_SUFFIXES) and not os.path.lexists(text)


def download_model(name: str, *, checkpoint: bool) -> Path:
    """Fetch the configs, and then the float graphs or else the safetensors.

    Args:
        name: The model's name on the Hub.
        checkpoint: Fetch the safetensors even if there are graphs.
    """
    folder = download(name, [*companions.PATTERNS, layouts.SHARD_INDEX, layouts.ADAPTER_CONFIG, "README.md"])
    # "config.json" keeps the client from warning that nothing matched. The commit keeps the files of one version.
    small = ["config.json", *map(glob.escape, layouts.module_files(folder))]
    commit = folder.name
    if not checkpoint:
        if graph := layouts.genai_graph(folder):
            return download(name, [*small, f"{glob.escape(graph)}*"], commit)
        download(name, [*small, *_graph_patterns(GraphRole.MODEL, GraphRole.ENCODER, GraphRole.DECODER_MERGED)], commit)
        if not any(folder.glob(f"**/{GraphRole.DECODER_MERGED}.onnx")):  # which would hold these two again
            download(name, [*small, *_graph_patterns(GraphRole.DECODER, GraphRole.DECODER_WITH_PAST)], commit)
        if layouts.graphs_in(folder):
            return folder
    return download(name, [*small, *map(glob.escape, layouts.shard_names(folder))], commit)


def _graph_patterns(*roles: GraphRole) -> list[str]:
    """The float graphs with their external data, such as model.onnx_data, but not model_fp16.onnx."""
    names = [*(f"{role}.onnx*" for role in roles), layouts.OTHER_PARTS[0]]  # the last shows a multimodal model
    return [place + name for place in layouts.GRAPH_FOLDERS for name in names]


def download(name: str, patterns: Iterable[str], commit: str | None = None) -> Path:
    """The cache's folder for a model, with the files that match `patterns`. Offline, the cache alone answers."""
    import huggingface_hub as hub
    from tqdm.auto import tqdm

    class SlowOnly(tqdm):
        """A progress bar that stays away when the files are small or cached, and when there is no terminal."""

        def __init__(self, *arguments: Any, **settings: Any) -> None:
            settings.pop("name", None)  # the client's own addition
            disable = hub.utils.are_progress_bars_disabled() or None
            super().__init__(*arguments, **settings | {"delay": _QUIET_SECONDS, "leave": False, "disable": disable})

    try:
        return Path(hub.snapshot_download(name, revision=commit, allow_patterns=list(patterns), tqdm_class=SlowOnly))
    except hub.errors.GatedRepoError as error:
        raise CalibrantError(f"{name} is gated. Accept its terms on the Hub, then run: hf auth login") from error
    except Exception as error:  # the client raises many kinds, its HTTP library's among them
        # Offline, the cache may hold only what transformers fetched. What is missing is named when it is read.
        if partly_cached := getattr(error, "snapshot_path", None):
            return Path(partly_cached)
        cause = printable(str(error).strip().partition("\n")[0])
        raise CalibrantError(
            f"{name} is no file or folder here, and could not be downloaded from the Hub ({cause}).{nearby(name)} "
            "Check the path, or the name and the connection. A private model needs: hf auth login"
        ) from error


def nearby(given: PathLike) -> str:
    """A question that offers the existing path closest to a mistyped one; empty if none is close."""
    path = Path(given)
    return suggestion(path.name, glob.glob("*", root_dir=path.parent))  # noqa: PTH207 (Path.glob raises for a long name)
