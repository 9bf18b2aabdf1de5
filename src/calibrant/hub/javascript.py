"""Makes an output folder load in transformers.js, which looks for graphs in onnx/ and reads how from config.json."""

import json
import shutil
from pathlib import Path

from calibrant.hub.folder import GraphRole, read_config
from calibrant.hub.layouts import GENAI_CONFIG

WEIGHTS_SUFFIX = "_data"  # after a graph's file name: the only external weights that optimum and transformers.js fetch
_SETTINGS = "transformers.js_config"


def prepare_for_javascript(folder: Path) -> None:
    config = read_config(folder / "config.json")
    if "model_type" not in config or (folder / GENAI_CONFIG).exists() or not any(folder.rglob("*.onnx")):
        return
    names = [f"{role}.onnx{suffix}" for role in GraphRole for suffix in ("", WEIGHTS_SUFFIX)]
    for name in names:
        if (folder / name).is_file():
            _link(folder / name, folder / "onnx" / name)

    settings = config[_SETTINGS] if isinstance(config.get(_SETTINGS), dict) else {}
    settings.pop("device_config", None)  # it may ask for a file of another precision
    settings.pop("use_external_data_format", None)
    settings["dtype"] = "fp32"  # its word for the file without a suffix
    weights = [name for name in names if name.endswith(WEIGHTS_SUFFIX) and (folder / "onnx" / name).is_file()]
    if weights:
        settings["use_external_data_format"] = {name.removesuffix(WEIGHTS_SUFFIX): 1 for name in weights}
    (folder / "config.json").write_text(json.dumps(config | {_SETTINGS: settings}, indent=2) + "\n", encoding="utf-8")


def _link(file: Path, second_name: Path) -> None:
    """A hard link takes no room, and stays a plain file when the folder is copied or uploaded."""
    second_name.parent.mkdir(exist_ok=True)
    try:
        second_name.hardlink_to(file)
    except OSError:  # the file system has none
        shutil.copyfile(file, second_name)
