"""What a job is to write, worked out from its arguments before any work is done."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from calibrant.errors import CalibrantError, import_extra
from calibrant.files import PathLike, check_outputs
from calibrant.hub import find_folder, names_folder
from calibrant.pipeline.backend import suffix_of
from calibrant.pipeline.folders import check_folder_output
from calibrant.planning.target import Target
from calibrant.targets import GGUF, ONNXRUNTIME, as_target

_TARGETS_BY_SUFFIX = {".tflite": "litert", ".circle": "circle", ".gguf": "gguf"}


def choose_target(named: str | None, model: Any, output: PathLike | None) -> Target:
    """The target that was named, or else the one that the output's suffix implies, or else the model's."""
    implied = _implied_by(output)
    target = as_target(named or implied or _implied_by(model) or ONNXRUNTIME)
    is_misnamed = suffix_of(output) == ".onnx" and target.backend != ONNXRUNTIME.backend
    if is_misnamed or implied not in (None, target.name):
        raise CalibrantError(f"A model for {target.name} is no {suffix_of(output)} file. Give {output} another name.")
    return target


def with_edge_types(target: Target, inputs: str | Sequence[str] | None, outputs: str | Sequence[str] | None) -> Target:
    """The target, with the types that the model is to take and give."""
    if inputs is None and outputs is None:
        return target
    if target.backend != "litert":
        raise CalibrantError(
            f"A model for {target.name} keeps its inputs and outputs. Leave out --input-type and --output-type, "
            "which are for LiteRT and Circle."
        )
    return replace(target, input_types=type_names(inputs), output_types=type_names(outputs))


def type_names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """The types of inputs or outputs, from a list or from a text with commas."""
    names = given.split(",") if isinstance(given, str) else given or ()
    return tuple(name.strip() for name in names)


def takes_checkpoints(target: Target) -> bool:
    """Whether its models are made from a language model's safetensors, rather than from a graph."""
    return target.backend == GGUF.backend


def is_quantized_checkpoint(model: Any) -> bool:
    """Whether this is a GGUF file, or a folder whose config says that its safetensors are quantized."""
    if names_folder(model):
        folder = find_folder(model)
        return not folder.graphs and "quantization_config" in folder.config
    return _implied_by(model) == GGUF.name


def require_llm_extra() -> None:
    """Say what to install before `pipeline.language` is imported."""
    for package in ("torch", "transformers"):
        import_extra(package, "llm")


def check_model_output(output: PathLike, model: Any) -> None:
    """Raise before the work if the quantized model could not be saved there."""
    if names_folder(model):
        check_folder_output(output, find_folder(model))
    else:
        check_outputs([output], [model] if isinstance(model, str | os.PathLike) else [])


def _implied_by(path: Any) -> str | None:
    return _TARGETS_BY_SUFFIX.get(suffix_of(path))
