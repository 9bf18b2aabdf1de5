"""Loads a checkpoint as one of transformers' own classes. Neither the checkpoint's code nor a pickle is run."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from calibrant.backends.torch.fitting import check_config_fits, check_layer_counts
from calibrant.backends.torch.pretrained.backbones import without_timm
from calibrant.errors import CalibrantError, printable
from calibrant.hub import ModelFolder

_EXPORT_ELSEWHERE = "Export it to ONNX yourself and give that folder, or pass the module itself in Python."
_GET_TIMM = "Install them with: pip install 'calibrant[timm]'"


def load_pretrained(folder: ModelFolder) -> tuple[Any, list[str]]:
    """The model in float32, and the names of the weights that the checkpoint lacks.

    transformers makes those up at random. Here they are NaN, so that an output which depends on one shows it.
    """
    if folder.config.get("quantization_config"):
        raise CalibrantError(f"{folder.name} is already quantized. Give the float model that it was made from.")
    if "pretrained_cfg" in folder.config:
        _check_timm(folder)
    model_class = _model_class(folder)
    check_layer_counts(folder)
    with refusing(folder, "loaded"):
        check_config_fits(folder, lambda: _untrained(model_class, folder))
        model, report = model_class.from_pretrained(
            folder.path,
            **without_timm(folder),
            dtype=torch.float32,
            attn_implementation="eager",  # plain products, which the runtimes fuse
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    missing = sorted(report["missing_keys"])
    for name, tensor in model.state_dict().items():
        if name in missing and tensor.is_floating_point():
            tensor.fill_(torch.nan)
    return model.eval(), missing


def _check_timm(folder: ModelFolder) -> None:
    """transformers says that timm is missing, or that it lacks a class, whatever keeps timm from being imported."""
    for package in ("torchvision", "timm"):
        if importlib.util.find_spec(package) is None:
            raise CalibrantError(
                f"{folder.name} needs timm and torchvision, and {package} is not installed. {_GET_TIMM}"
            )
        try:
            importlib.import_module(package)
        except Exception as error:  # torchvision raises a RuntimeError beside another build of PyTorch
            cause = printable(str(error).strip().partition("\n")[0][:200])
            raise CalibrantError(
                f"{folder.name} needs {package}, which is installed but does not import beside PyTorch "
                f"{torch.__version__} ({cause}). Install torch, torchvision and timm together, from one index."
            ) from error


def _untrained(model_class: Any, folder: ModelFolder) -> Any:
    config = without_timm(folder).get("config")
    if model_class is transformers.AutoModel:
        config = config or transformers.AutoConfig.from_pretrained(folder.path, trust_remote_code=False)
        return model_class.from_config(config, trust_remote_code=False)
    return model_class(config or model_class.config_class.from_pretrained(folder.path))


def _model_class(folder: ModelFolder) -> Any:
    config = folder.config
    name = folder.head
    if not name:
        is_timm = "pretrained_cfg" in config
        return transformers.TimmWrapperForImageClassification if is_timm else transformers.AutoModel
    found = getattr(transformers, name, None)
    has_own_code = name in str(config.get("auto_map")) and config.get("model_type") not in transformers.CONFIG_MAPPING
    if has_own_code or not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise CalibrantError(
            f"{folder.name} is a {printable(name)}, which transformers {transformers.__version__} does not have, and "
            f"code that comes with a model is never run. Upgrade transformers. Otherwise: {_EXPORT_ELSEWHERE}"
        )
    # sentence-transformers uses only the body of a model, whatever head it was first trained with.
    if folder.pools_tokens and not name.endswith("EncoderModel"):
        return transformers.AutoModel
    return found


@contextmanager
def refusing(folder: ModelFolder, step: str) -> Iterator[None]:
    """Word any failure of transformers or the exporter for the user. `step` completes "could not be ..."."""
    try:
        yield
    except CalibrantError:
        raise
    except ImportError as error:
        if "timm" in str(error).lower():  # a backbone comes from there
            _check_timm(folder)
        raise CalibrantError(f"{folder.name} could not be {step}: {' '.join(str(error).split())}") from error
    except Exception as error:  # they raise whatever the model's code does
        cause = printable(str(error.__cause__ or error).strip().partition("\n")[0][:400])
        raise CalibrantError(f"{folder.name} could not be {step} ({cause}). {_EXPORT_ELSEWHERE}") from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hold back its notices and progress bars. What matters among them is checked here, and refused."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
