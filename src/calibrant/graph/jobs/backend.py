"""Finds the backend of a model."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calibrant.backends.litert.backend import LITERT
from calibrant.backends.model import Backend, FileBackend, Stored
from calibrant.backends.onnx.backend import ONNX
from calibrant.backends.onnx.seq2seq.backend import SEQ2SEQ
from calibrant.errors import CalibrantError
from calibrant.evaluate.runnable import Runnable
from calibrant.graph.planning.target import Target
from calibrant.graph.targets import TARGETS
from calibrant.support.files import PathLike, atomic_write, read_json, suffix_of

BACKENDS: tuple[Backend[Any], ...] = (ONNX, SEQ2SEQ, LITERT)
_LARGEST_CONFIG = 16 << 20


def backend_of(model: Any) -> Backend[Any]:
    """The backend of a stored model, or of a file by its suffix. Anything else is taken for ONNX."""
    for backend in BACKENDS:
        if backend.holds(model) or suffix_of(model) in backend.suffixes:
            return backend
    return ONNX


def file_backend_of(stored: Stored) -> FileBackend[Any]:
    """The backend of a model that is known to be one graph."""
    backend = backend_of(stored)
    assert isinstance(backend, FileBackend)
    return backend


def load_model(model: Any) -> Stored:
    """Open a model of one graph, whichever backend reads it."""
    if suffix_of(model) == ".gguf":
        raise CalibrantError(
            f"{model} is a GGUF file, which only compare reads, beside its checkpoint. To quantize, give the "
            "checkpoint's folder or Hub name. To list the file's tensors, use gguf-dump."
        )
    return backend_of(model).load(model)


def as_given(stored: Stored) -> Runnable:
    """The model on its reference runtime. Its network and metadata can be read without running it."""
    return backend_of(stored).runnable(stored, None, None)


def check_target(stored: Stored, target: Target) -> None:
    """Refuse a target whose runtime does not load this kind of model."""
    backend = backend_of(stored).name
    if target.backend != backend:
        fitting = ", ".join(name for name, other in TARGETS.items() if other.backend == backend)
        raise CalibrantError(
            f"{stored.name} cannot be written for {target.name}, which loads another kind of file. "
            f"Convert the float model first, or choose a target from: {fitting}."
        )


@dataclass(frozen=True)
class OneFile:
    """The `JobOutput` of a model of one graph."""

    stored: Stored
    voice_config: bytes | None = None  # Piper reads it from the model's path with ".json" added

    def in_memory(self) -> Any:
        return file_backend_of(self.stored).in_memory(self.stored)

    def save(self, path: PathLike) -> None:
        file_backend_of(self.stored).save(self.stored, path)
        if self.voice_config is not None:
            with atomic_write(f"{path}.json") as temporary:
                temporary.write_bytes(self.voice_config)


def voice_config_of(source: Stored) -> bytes | None:
    """The config beside a Piper voice. Any other file of that name is not the model's to pass on."""
    file = Path(f"{source.files[0]}.json") if source.files else None
    if file is None or not file.is_file():
        return None
    try:
        config = read_json(file, _LARGEST_CONFIG)
    except CalibrantError:
        return None
    return file.read_bytes() if isinstance(config, dict) and "phoneme_id_map" in config else None
