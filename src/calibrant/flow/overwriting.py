"""Keeps an output from replacing any file that a job reads."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from calibrant.data import Data
from calibrant.errors import CalibrantError
from calibrant.support.files import PathLike, refuse_overwrite

# What Calibrant writes and never reads as data. Such a file may be written again, also inside a folder of data.
_OUTPUT_SUFFIXES = (".onnx", ".tflite", ".circle", ".gguf", ".html", ".calib", ".checkpoint", ".plan", ".cache")


def protect_inputs(outputs: Iterable[PathLike | None], inputs: Iterable[Any]) -> None:
    """Raise if an output is one of the inputs, or a file in one that is a folder.

    An input may be a path, a list of paths or a `Data`, with all the files that it names. Anything else is passed over.
    """
    existing = [Path(output) for output in outputs if output and Path(output).is_file()]
    if not existing:
        return
    paths = input_paths(inputs)
    for output in existing:
        refuse_overwrite(output, paths)
        if output.suffix.lower() in _OUTPUT_SUFFIXES:
            continue
        for folder in filter(Path.is_dir, paths):
            if output.parent.resolve().is_relative_to(folder.resolve()):
                raise CalibrantError(
                    f"Writing {output} would overwrite a file of the input {folder}. Choose another output path."
                )


def input_paths(inputs: Iterable[Any]) -> list[Path]:
    """The files and folders that these inputs name."""
    return [path for given in inputs for path in _paths_in(given)]


def _paths_in(given: Any) -> Iterator[Path]:
    if isinstance(given, Data):
        for field in fields(given):
            yield from _paths_in(getattr(given, field.name))
    elif isinstance(given, list | tuple):
        for entry in given:
            if _is_existing_path(entry):
                yield Path(entry)
    elif _is_existing_path(given):
        yield Path(given)


def _is_existing_path(given: Any) -> bool:
    # Unlike Path.exists, this also answers for a text that is too long to be a path.
    return isinstance(given, str | os.PathLike) and os.path.exists(given)  # noqa: PTH110
