"""Exports a checkpoint, and keeps the graphs for the next command.

A kept export is found by all that decides it: the content of the weights and configs, and the code that exports them.
"""

from __future__ import annotations

import gc
import importlib.metadata
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import xxhash

from calibrant.errors import CalibrantError, import_extra
from calibrant.hub import GraphRole, ModelFolder
from calibrant.support.files import atomic_folder, file_digest, read_json
from calibrant.support.memory import release_memory

_MOST_BYTES = 10 << 30  # beyond it, the exports that were used longest ago are deleted
_DIGESTS = "digests.json"
_KEY = "[0-9a-f]" * 32
_LIBRARIES = ("torch", "transformers", "onnx", "onnx-ir", "onnxscript", "timm")
_EXPORTER = Path(__file__).parents[2] / "backends" / "torch"


def exported_graphs(checkpoint: ModelFolder, destination: Path) -> dict[GraphRole, Path]:
    """Write the model's graphs into the folder `destination`, and return their files."""
    cache = _cache_folder()
    entry = cache and cache / _key(checkpoint)
    if entry and (graphs := _restored(entry, destination)):
        return graphs

    for package in ("torch", "onnxscript", "transformers.exporters"):
        import_extra(package, "transformers")
    from calibrant.backends.torch.pretrained.export import export_checkpoint

    graphs = export_checkpoint(checkpoint, destination)
    gc.collect()  # the traced programs hold the weights, in cycles
    release_memory()
    if entry:
        with suppress(CalibrantError, OSError):  # a cache that is full or read-only only costs time
            _keep([file for graph in graphs.values() for file in destination.glob(f"{graph.name}*")], entry)
    return graphs


def _cache_folder() -> Path | None:
    chosen = os.environ.get("CALIBRANT_CACHE")
    if chosen == "off":
        return None
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "calibrant"  # noqa: PTH111
    return Path(chosen or usual) / "exports"


def _key(checkpoint: ModelFolder) -> str:
    files = [*checkpoint.weights, *checkpoint.companions]
    parts = [f"{file.relative_to(checkpoint.path)} {file_digest(file)}" for file in files]
    parts += map(file_digest, sorted(_EXPORTER.rglob("*.py")))
    for library in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            parts.append(f"{library} {importlib.metadata.version(library)}")
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def _restored(entry: Path, destination: Path) -> dict[GraphRole, Path]:
    """Copies, since another command may delete the entry. Empty if it is missing or damaged."""
    try:
        digests = read_json(entry / _DIGESTS)
        destination.mkdir(parents=True, exist_ok=True)
        files = [file for file in entry.iterdir() if file.name != _DIGESTS]
        copies = [Path(shutil.copyfile(file, destination / file.name)) for file in files]
    except (CalibrantError, OSError):
        return {}
    if digests != {copy.name: file_digest(copy) for copy in copies}:
        for copy in copies:
            copy.unlink()
        return {}
    with suppress(OSError):
        os.utime(entry)
    return {role: file for role in GraphRole if (file := destination / f"{role}.onnx") in copies}


def _keep(files: list[Path], entry: Path) -> None:
    room = _MOST_BYTES - sum(file.stat().st_size for file in files)
    if room < 0:
        return
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # the weights may be private
    for other in sorted(entry.parent.glob(_KEY), key=lambda folder: -folder.stat().st_mtime):
        room -= sum(file.stat().st_size for file in other.iterdir())
        if room < 0:
            shutil.rmtree(other)
    with atomic_folder(entry) as staged:
        digests = {file.name: file_digest(Path(shutil.copyfile(file, staged / file.name))) for file in files}
        (staged / _DIGESTS).write_text(json.dumps(digests), encoding="utf-8")
