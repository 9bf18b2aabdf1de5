"""Chooses how audio reaches the model, from the config and the options that the user gave."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from calibrant.data.audio.decoding import HIGHEST_RATE, LOWEST_RATE
from calibrant.data.audio.extractors import Extractor, framed
from calibrant.data.audio.feeders import ByNameFeeder, Feeder, FittingFeeder
from calibrant.data.hub import companion_file, import_transformers
from calibrant.data.model_config import read_settings
from calibrant.data.options import Data
from calibrant.data.spec import InputSpec
from calibrant.errors import CalibrantError
from calibrant.support.files import PathLike
from calibrant.support.validation import validated

_NAME = "preprocessor_config.json"
_COMBINED_NAME = "processor_config.json"  # of a processor of several modalities, with the settings under a key
_COMBINED_KEYS = ("feature_extractor", "audio_processor")


@dataclass(frozen=True)
class _Sizes:
    """An extractor allocates by these without checking them."""

    sampling_rate: Annotated[int, Field(ge=LOWEST_RATE, le=HIGHEST_RATE)] = 16_000
    feature_size: Annotated[int, Field(ge=1, le=1024)] = 1
    num_mel_bins: Annotated[int, Field(ge=1, le=1024)] = 1
    n_fft: Annotated[int, Field(ge=16, le=16_384)] = 16
    hop_length: Annotated[int, Field(ge=1, le=16_384)] = 1
    chunk_length: Annotated[float, Field(gt=0, le=600)] = 1  # seconds


def choose_feeder(data: Data, specs: Sequence[InputSpec]) -> Feeder:
    file = _find_config(data)
    if file is None:
        return _without_config(data, specs)
    feeder = _from_config(file, specs)
    if data.sample_rate not in (None, feeder.rate):
        raise CalibrantError(
            f"{file} says that the model takes {feeder.rate} Hz, not {data.sample_rate}. Leave out --sample-rate: "
            "files at any rate are resampled."
        )
    return feeder


def _find_config(data: Data) -> Path | None:
    """The preprocessor that was given, or else the model's own, or else one in the folder of clips."""
    if data.preprocessor is not None:
        return _given_config(data.preprocessor)
    files = []
    if data.model_folder is not None:
        files += [data.model_folder / _NAME, data.model_folder / _COMBINED_NAME]
    if data.is_path:
        files.append(Path(data.source, _NAME))
    return next(filter(Path.is_file, files), None)


def _given_config(given: PathLike) -> Path:
    try:
        return companion_file(given, _NAME)
    except CalibrantError:
        with suppress(CalibrantError):
            return companion_file(given, _COMBINED_NAME)
        raise


def _without_config(data: Data, specs: Sequence[InputSpec]) -> Feeder:
    """The rate is the user's or the model's, and is never guessed."""
    rate = data.sample_rate or next(filter(None, (spec.declared.sample_rate for spec in specs)), None)
    if rate is None and (config := next(filter(None, (spec.declared.config for spec in specs)), None)):
        return _from_config(config, specs)
    if rate is None:
        raise CalibrantError(
            f"{data} holds audio, and nothing says at what rate the model takes it. Give --sample-rate if it takes a "
            "waveform, or --preprocessor with its preprocessor_config.json."
        )
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise CalibrantError(f"--sample-rate is in Hz, from {LOWEST_RATE} to {HIGHEST_RATE}, not {rate}.")
    feeder = FittingFeeder.of(Extractor(rate), specs)
    if feeder is None:
        raise CalibrantError(
            f"{data} holds audio, but no input of the model has the shape of a waveform. If it takes spectrograms, "
            "give --preprocessor with its preprocessor_config.json, or give arrays."
        )
    return feeder


def _from_config(file: Path, specs: Sequence[InputSpec]) -> Feeder:
    settings = _audio_settings(file)
    name = settings.get("feature_extractor_type")
    if name is None and settings.get("feature_size") == 1:
        name = "Wav2Vec2FeatureExtractor"  # the first configs did not name their extractor
    if not isinstance(name, str) or "size" in settings:
        raise CalibrantError(
            f"{file} is not the config of an audio feature extractor: it needs a feature_extractor_type for sound. "
            "Check the file."
        )
    library = _from_transformers(name, settings, file)
    extractor = framed(library)
    if extractor is None:
        return ByNameFeeder(library, specs)
    feeder = FittingFeeder.of(extractor, specs)
    if feeder is None:
        raise CalibrantError(
            f"No input of the model has the axes of what {name} gives. Check that {file} belongs to this model."
        )
    return feeder


def _audio_settings(file: Path) -> dict[str, Any]:
    settings = read_settings(file)
    for key in _COMBINED_KEYS:
        if isinstance(settings.get(key), dict):
            settings = settings[key]
    return {key: value for key, value in settings.items() if value is not None}


def _from_transformers(name: str, settings: dict[str, Any], file: Path) -> Any:
    try:
        validated(_Sizes, {key: value for key, value in settings.items() if key in _Sizes.__annotations__})
    except CalibrantError as error:
        raise CalibrantError(f"{file} cannot be followed. {error} Check the file.") from None
    transformers = import_transformers()
    try:
        kind = getattr(transformers, name)
        if not issubclass(kind, transformers.SequenceFeatureExtractor) and not getattr(kind, "is_dummy", False):
            raise TypeError("it is no extractor of audio")
        return kind.from_dict(settings | {"dither": 0.0} if "dither" in settings else settings)
    except Exception as error:  # from a missing library to a setting that it refuses
        raise CalibrantError(
            f"{file} is for {name!r}, which transformers did not load ({' '.join(str(error).split())[:200]}). "
            "Install what is missing, or give arrays."
        ) from error
