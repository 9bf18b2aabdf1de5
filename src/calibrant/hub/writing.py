"""Writes a quantized model's folder whole, and replaces only a folder that holds nothing of the user's."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from calibrant.errors import CalibrantError, some_names
from calibrant.files import PathLike, atomic_folder, check_version, check_writable
from calibrant.hub.folder import ModelFolder, read_config

MANIFEST = "calibrant.json"  # lists what was written, so that a later run can tell whether the folder was touched
_FORMAT_VERSION = 1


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
        _forget_other_files(staged / "config.json")
        (staged / "README.md").write_text(card, encoding="utf-8")
        yield staged
        digests = {name: _digest(staged / name) for name in _files_in(staged)}
        manifest = {"format_version": _FORMAT_VERSION, "xxh3_64": digests}
        (staged / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        check_output_folder(path)  # again, since the block may have taken hours


def copy_companions(source: ModelFolder, folder: Path) -> tuple[Path, ...]:
    """Copy a model's configs and tokenizer into `folder`, and return the copies."""
    copies = tuple(folder / file.relative_to(source.path) for file in source.companions)
    for file, copy in zip(source.companions, copies, strict=True):
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    return copies


def _forget_other_files(config_file: Path) -> None:
    """transformers.js may be told to fetch a file of another precision, or external data. The output has neither."""
    config = read_config(config_file)
    settings = config.get("transformers.js_config")
    if isinstance(settings, dict):
        settings.pop("use_external_data_format", None)
        settings.pop("device_config", None)
        settings["dtype"] = "fp32"  # its word for the file without a suffix
        config_file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def check_output_folder(path: PathLike, source: ModelFolder | None = None) -> None:
    """Raise unless `path` is free, an empty folder, or an earlier output that nobody has changed or added to.

    Args:
        path: The folder to write.
        source: The float model, which is never replaced.
    """
    target = Path(path)
    if source and source.path.resolve().is_relative_to(target.resolve()):
        raise CalibrantError(f"Writing {path} would overwrite the input {source.name}. Choose another output path.")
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
    with file.open("rb") as content:
        return hashlib.file_digest(content, xxhash.xxh3_64).hexdigest()
