"""Finds and reads the file that says how a model wants its images."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import BeforeValidator, Field, FiniteFloat

from calibrant.data.hub import companion_file
from calibrant.data.images.geometry import MAX_SIDE
from calibrant.data.model_config import read_settings
from calibrant.data.options import Data
from calibrant.errors import CalibrantError
from calibrant.support.files import PathLike, read_json
from calibrant.support.validation import validated

T = TypeVar("T")

Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
PerChannel = Annotated[tuple[FiniteFloat, ...], BeforeValidator(lambda given: np.ravel(given).tolist())]

_NAME = "preprocessor_config.json"
# Files that may hold the settings under a key: those of a processor of several modalities, and of timm.
_NESTED = {"processor_config.json": "image_processor", "config.json": "pretrained_cfg"}


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    settings: dict[str, Any]  # with lower-case keys, and without nulls

    def validated(self, schema: type[T], settings: dict[str, Any]) -> T:
        try:
            return validated(schema, settings)
        except CalibrantError as error:
            raise _not_a_config(self.path, str(error)) from None


def find_config(data: Data) -> ConfigFile | None:
    """The preprocessor that was given, or else the model's own, or else one in the folder of images."""
    if data.preprocessor is not None:
        return _find(data.preprocessor)
    if data.model_folder is not None and _describes_images(data.model_folder):
        return _find(data.model_folder)
    if data.is_path and Path(data.source, _NAME).is_file():
        return _read(Path(data.source, _NAME))
    return None


def _describes_images(folder: Path) -> bool:
    return (folder / _NAME).is_file() or any(key in read_settings(folder / name) for name, key in _NESTED.items())


def _find(given: PathLike) -> ConfigFile:
    try:
        file = companion_file(given, _NAME)
    except CalibrantError:
        for name in _NESTED:
            with suppress(CalibrantError):
                return _read(companion_file(given, name))
        raise
    config = _read(file)
    if not {"image_processor_type", "feature_extractor_type"} & config.settings.keys():
        with suppress(CalibrantError):
            companion_file(given, "config.json")  # transformers then tells the processor from the model's type
    return config


def _read(file: Path) -> ConfigFile:
    settings = read_json(file)
    for key in _NESTED.values():
        if isinstance(settings, dict) and key in settings:
            settings = settings[key]
    if not isinstance(settings, dict):
        raise _not_a_config(file, "It holds no JSON object.")
    settings = _tidied(settings)
    telling = {"size", "crop_size", "input_size", "image_mean", "image_std", "rescale_factor", "image_processor_type"}
    if not telling & settings.keys():
        raise _not_a_config(file, "It has no size, image_mean or image_std.")
    return ConfigFile(file, settings)


def _tidied(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key.lower(): _tidied(item) for key, item in value.items() if item is not None}


def _not_a_config(file: Path, problem: str) -> CalibrantError:
    return CalibrantError(f"{file} is not an image preprocessor's config. {problem} Check the file.")
