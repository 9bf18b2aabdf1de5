"""Finds a model's companion file, given the file, its folder or the model's name on Hugging Face."""

import os
import re
from pathlib import Path
from types import ModuleType

from calibrant.errors import CalibrantError
from calibrant.support.files import PathLike, existing_file

_MODEL_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")  # "gpt2" or "owner/model"


def companion_file(given: PathLike, name: str) -> Path:
    """The local path of the file called `name`, such as "tokenizer.json". A model name is downloaded."""
    path = Path(given)
    if path.is_dir():
        return existing_file(path / name)
    if path.exists() or path.suffix.lower() == ".json" or not _MODEL_NAME.fullmatch(os.fspath(given)):
        return existing_file(path)
    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(os.fspath(given), name))
    except Exception as error:  # the hub's client raises many kinds
        raise CalibrantError(
            f"{given} is no local path, and its {name} could not be downloaded ({type(error).__name__}). "
            f"Check the name, or give the path of a {name}."
        ) from error


def import_transformers() -> ModuleType:
    """Import transformers, which takes seconds. Its processors and chat templates need no PyTorch."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # such as that PyTorch is not installed
    import transformers

    return transformers
