"""Explains a missing ONNX Runtime, or one that another build has overwritten.

Its builds, such as onnxruntime and onnxruntime-gpu, write the same folder. The last one installed replaces the others'
files, and uninstalling any of them removes the files of all.
"""

import importlib
from importlib.metadata import Distribution
from pathlib import Path

from calibrant.errors import CalibrantError, warn

_CPU_BUILD = "onnxruntime"


def check_runtime() -> None:
    """Imports ONNX Runtime. Raises if it is unusable, and warns if the CPU's build has replaced another."""
    try:
        runtime = importlib.import_module("onnxruntime")
    except ImportError as error:
        raise _unusable(str(error)) from error
    if runtime.__file__ is None:
        raise _unusable("only an empty folder is left of it")
    if getattr(runtime, "package_name", None) != _CPU_BUILD:
        return
    for build in _other_builds(Path(runtime.__file__).parents[1]):
        warn(
            f"The package onnxruntime has overwritten {build}, whose execution providers are gone. To get them back: "
            f"pip uninstall onnxruntime {build}, then pip install {build}."
        )


def _other_builds(site_packages: Path) -> list[str]:
    """Plug-ins and extensions have similar names, and a folder of their own."""
    found = [Distribution.at(record) for record in sorted(site_packages.glob("onnxruntime_*.dist-info"))]
    return [each.name for each in found if "onnxruntime/__init__.py," in (each.read_text("RECORD") or "")]


def _unusable(cause: str) -> CalibrantError:
    return CalibrantError(
        f"ONNX Runtime does not import ({cause}). Install one build of it, and only one: "
        "pip install --force-reinstall onnxruntime, or onnxruntime-gpu."
    )
