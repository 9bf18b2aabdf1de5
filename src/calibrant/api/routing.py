"""Which flow a call belongs to, worked out from its arguments before any work is done."""

from __future__ import annotations

from typing import Any

from calibrant.errors import CalibrantError, choose, import_extra
from calibrant.graph.planning.target import Target
from calibrant.graph.targets import ONNXRUNTIME, TARGETS
from calibrant.llm.formats import CHECKPOINT_FORMATS, CheckpointFormat
from calibrant.support.files import PathLike, suffix_of

_TARGETS_BY_SUFFIX = {".tflite": "litert", ".circle": "circle", ".gguf": "gguf"}


def target_named(name: str) -> Target | CheckpointFormat:
    """A runtime for graphs, or a format for language models."""
    known: dict[str, Target | CheckpointFormat] = {**TARGETS, **CHECKPOINT_FORMATS}
    return known[choose("target", name, known)]


def choose_target(named: str | None, model: Any, output: PathLike | None) -> Target | CheckpointFormat:
    """The target that was named, or else the one that the output's suffix implies, or else the model's."""
    implied = _TARGETS_BY_SUFFIX.get(suffix_of(output))
    target = target_named(named or implied or _TARGETS_BY_SUFFIX.get(suffix_of(model)) or ONNXRUNTIME.name)
    writes_onnx = isinstance(target, Target) and target.backend == ONNXRUNTIME.backend
    if (suffix_of(output) == ".onnx" and not writes_onnx) or implied not in (None, target.name):
        raise CalibrantError(f"A model for {target.name} is no {suffix_of(output)} file. Give {output} another name.")
    return target


def require_llm_extra() -> None:
    """Say what to install before the flow for language models is imported."""
    import_extra("torch", "llm")


def refuse_device(device: str | None) -> None:
    """A graph runs where its runtime's providers say."""
    if device not in (None, "cpu"):
        raise CalibrantError(
            "--device is for GGUF and compressed-tensors. To run an ONNX model on a GPU, give --provider."
        )
