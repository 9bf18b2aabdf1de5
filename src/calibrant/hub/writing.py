"""Writes a quantized model's folder whole, and replaces only a folder that holds nothing of the user's."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from calibrant.errors import CalibrantError, some_names
from calibrant.hub.companions import copy_companions, tidy_configs
from calibrant.hub.folder import ModelFolder, read_config
from calibrant.hub.javascript import prepare_for_javascript
from calibrant.hub.layouts import MANIFEST, would_be_read
from calibrant.support.files import PathLike, atomic_folder, check_version, check_writable, file_digest

_FORMAT_VERSION = 1  # of the manifest, by which a later run tells whether the folder was touched


@contextmanager
def write_folder(path: PathLike, source: ModelFolder, card: str) -> Iterator[Path]:
    """Yield a temporary folder for the quantized weights, which becomes `path` once the block succeeds.

    Args:
        path: The folder to write. After any failure it is as it was.
        source: The float model. Its configs and tokenizer are copied, and none of its weights.
        card: The text of README.md.
    """
    check_output_folder(path, source)
    with atomic_folder(path) as staged:
        copy_companions(source, staged)
        (staged / "README.md").write_text(card, encoding="utf-8")
        yield staged
        tidy_configs(staged)
        prepare_for_javascript(staged)
        digests = {name: _digest(staged / name) for name in _files_in(staged)}
        manifest = {"format_version": _FORMAT_VERSION, "xxh3_64": digests}
        (staged / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        check_output_folder(path)  # again, since the block may have taken hours


def check_output_folder(path: PathLike, source: ModelFolder | None = None) -> None:
    """Raise unless `path` is free, an empty folder, or an earlier output that nobody has changed or added to.

    Args:
        path: The folder to write.
        source: The float model, which is never replaced.
    """
    target = Path(path)
    if source and (source.origin or source.path).resolve().is_relative_to(target.resolve()):
        raise CalibrantError(f"Writing {path} would overwrite the input {source.name}. Choose another output path.")
    if source:
        check_not_read_back(target, source)
    check_writable(target)
    if not target.exists():
        return
    if not target.is_dir():
        raise CalibrantError(f"{target} is a file, and this model is written as a folder. Choose another path.")
    if target.resolve().is_mount() or Path.cwd().is_relative_to(target.resolve()):
        raise CalibrantError(f"{target} is in use, so a new folder cannot take its place. Give a new folder inside it.")
    if foreign := _foreign_files(target):
        raise CalibrantError(
            f"{target} holds {some_names(foreign, most=3)}, which Calibrant did not write or which changed since. "
            "Nothing was replaced. Choose another path, or remove the folder."
        )


def check_not_read_back(path: Path, source: ModelFolder) -> None:
    """Raise if the next command would take this output for the float model."""
    if would_be_read(path, source.origin or source.path):
        raise CalibrantError(
            f"{path} is where the float graphs of {source.name} are looked for, so the output would be taken for the "
            "float model from then on. Choose another output path."
        )


def _foreign_files(folder: Path) -> list[str]:
    manifest = read_config(folder / MANIFEST)
    digests = manifest.get("xxh3_64")
    if not isinstance(digests, dict):
        return sorted(entry.name for entry in folder.iterdir())
    check_version(manifest.get("format_version"), _FORMAT_VERSION, folder / MANIFEST)
    names = [name for name in _files_in(folder) if name != MANIFEST]
    return [name for name in names if name not in digests or digests[name] != _digest(folder / name)]


def _files_in(folder: Path) -> list[str]:
    """The relative path of everything but real folders, at any depth."""
    entries = [entry for entry in folder.rglob("*") if entry.is_symlink() or not entry.is_dir()]
    return sorted(entry.relative_to(folder).as_posix() for entry in entries)


def _digest(file: Path) -> str | None:
    """None for a link or a device, which is never written here."""
    if file.is_symlink() or not file.is_file() or not os.access(file, os.R_OK):
        return None
    return file_digest(file)
