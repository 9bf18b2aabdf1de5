"""Reading and writing files safely: bounded in size, tolerant of editors, and never half-written."""

import glob
import hashlib
import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import webencodings
import xxhash

from calibrant.errors import CalibrantError

PathLike = str | os.PathLike[str]

# Far beyond any real recipe, config or cache, and small enough that a wrong path cannot exhaust memory or the stack.
MAX_TEXT_BYTES = 64 << 20
MAX_NESTING = 64

_LONGEST_STEM = 50  # characters of up to four bytes each, so that a temporary name stays within 255 bytes
# Two or more from the root or a drive on. One alone may be a class, as AudioSet's /m/09x0r.
_FOLDERS = re.compile(r"""(?<![^\s"'=(])(?:[A-Za-z]:[/\\]+|/|~/)(?:[^\s"'/\\]+[/\\]+){2,}""")
# Hugging Face's cache links each file of a snapshot to a blob of the same repository.
_HUB_REPOSITORY = re.compile(r"(.*[/\\]models--[^/\\]+)[/\\]snapshots[/\\]")


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once the block succeeds. Missing folders are made.

    After any failure, a full disk included, `path` is as it was and the temporary file is gone.
    """
    target = Path(path)
    with _explaining_failure(target):
        _check_replaceable(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = _hidden_beside(target, "partial")
        try:
            temporary.touch()
            _take_permissions(temporary, target)
            yield temporary
            _flush(temporary)
            _take_permissions(temporary, target)  # again, since the block may have put another file there
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: PathLike) -> Iterator[Path]:
    """Yield a temporary folder, which replaces the folder `path` and all in it once the block succeeds.

    After any failure `path` is as it was and the temporary folder is gone. A link to a folder is followed.
    """
    target = Path(path).resolve()
    with _explaining_failure(Path(path)):
        temporary = _hidden_beside(target, "partial")
        # A folder cannot be renamed over a full one, so the earlier one steps aside first.
        earlier = _hidden_beside(target, "replaced")
        temporary.mkdir(parents=True)
        try:
            _take_permissions(temporary, target)
            yield temporary
            for file in filter(Path.is_file, temporary.rglob("*")):
                _flush(file)
            if target.exists():
                target.rename(earlier)
            temporary.rename(target)
        finally:
            if earlier.exists() and not target.exists():
                earlier.rename(target)
            shutil.rmtree(temporary, ignore_errors=True)
        shutil.rmtree(earlier, ignore_errors=True)


def remove_leftovers(target: Path) -> None:
    """Clear up after a write to `target` that was killed. No other may be under way."""
    pattern = f".{glob.escape(target.name[:_LONGEST_STEM])}.{'[0-9a-f]' * 8}"
    for earlier in target.parent.glob(f"{pattern}.replaced"):
        if not target.exists():
            earlier.rename(target)
    for leftover in [*target.parent.glob(f"{pattern}.partial"), *target.parent.glob(f"{pattern}.replaced")]:
        remove(leftover)


def remove(path: Path) -> None:
    """Remove a file or a folder, if it is there."""
    shutil.rmtree(path, ignore_errors=True)
    path.unlink(missing_ok=True)


def _take_permissions(temporary: Path, target: Path) -> None:
    """What only some could read stays so when it is replaced."""
    if not target.exists():
        return
    earlier = target.stat()
    with suppress(OSError):  # not every file system has them
        temporary.chmod(stat.S_IMODE(earlier.st_mode) | stat.S_IRUSR | stat.S_IWUSR)
        if temporary.stat().st_gid != earlier.st_gid:
            shutil.chown(temporary, group=earlier.st_gid)


def _hidden_beside(target: Path, suffix: str) -> Path:
    return target.with_name(f".{target.name[:_LONGEST_STEM]}.{uuid.uuid4().hex[:8]}.{suffix}")


def _flush(file: Path) -> None:
    """Some file systems report a full disk only now, and a crash must not leave a name on unwritten data."""
    with file.open("rb+") as written:
        os.fsync(written.fileno())


@contextmanager
def _explaining_failure(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Check the folder's permissions" if isinstance(error, PermissionError) else "Free some space"
        raise CalibrantError(
            f"Cannot write {target}: {error.strerror or error}. {remedy} or choose another path."
        ) from error


def write_bytes(path: PathLike, content: bytes, limit: int | None = None) -> None:
    """Write atomically. `limit` is that of the file's reader."""
    if limit is not None and len(content) > limit:
        raise CalibrantError(
            f"{path} would be larger than the limit of {limit >> 20} MiB, and could not be read again, so it was not "
            "written. Save less in one file."
        )
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: PathLike, text: str, limit: int | None = None) -> None:
    """As `write_bytes`, in UTF-8. Bytes of a file name that were not text are spelt out."""
    write_bytes(path, text.encode(errors="backslashreplace"), limit)


def refuse_overwrite(output: PathLike, inputs: Iterable[PathLike]) -> None:
    """Raise if `output` is one of `inputs`, under any name or link."""
    for source in inputs:
        if Path(output).exists() and Path(source).exists() and Path(output).samefile(source):
            raise CalibrantError(f"Writing {output} would overwrite the input {source}. Choose another output path.")


def check_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    """Raise before the work, rather than after it, if an output cannot be written or would replace another file.

    Args:
        outputs: The files that the job will write. None stands for one that was not asked for.
        inputs: The files that it reads.
    """
    targets = [Path(path) for path in outputs if path]
    sources = [path for path in inputs if path]
    resolved = [target.resolve() for target in targets]
    for target in targets:
        refuse_overwrite(target, sources)
        if resolved.count(target.resolve()) > 1:
            raise CalibrantError(f"{target} is given for two outputs. Give each its own path.")
        _check_replaceable(target)
        check_writable(target)


def check_writable(target: Path) -> None:
    """Raise unless the nearest folder above `target` that exists can be written to."""
    folder = next((parent for parent in target.absolute().parents if parent.exists()), target)
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise CalibrantError(f"Cannot write {target}: {folder} is not a writable folder. Choose another path.")


def _check_replaceable(target: Path) -> None:
    if target.is_dir():
        raise CalibrantError(f"{target} is a folder. Give the name of the file to write.")
    if target.exists() and not target.is_file():
        raise CalibrantError(f"{target} is a device or a pipe, which a file must not replace. Give the name of a file.")


def without_folders(text: str) -> str:
    """The text with only the last name of each absolute path in it, since the folders tell of the user's machine."""
    return _FOLDERS.sub("", text)


def starts_with_folders(text: str) -> bool:
    return _FOLDERS.match(text) is not None


def stays_inside(file: Path, folder: Path) -> bool:
    """Whether a file lies in a model's folder, also after following links."""
    root = folder.resolve()
    repository = _HUB_REPOSITORY.match(str(root))
    return file.resolve().is_relative_to(repository[1] if repository else root)


def existing_file(path: PathLike) -> Path:
    """The path, if it is that of a file that can be read."""
    file = Path(path)
    if not file.is_file():
        problem = "is not a file" if file.exists() else "does not exist"
        raise CalibrantError(f"{file} {problem}. Check the path.")
    if not os.access(file, os.R_OK):
        raise CalibrantError(f"{file} cannot be read. Check its permissions.")
    return file


def read_bytes(path: PathLike, limit: int = MAX_TEXT_BYTES) -> bytes:
    """The content of a file of at most `limit` bytes."""
    file = existing_file(path)
    if file.stat().st_size > limit:
        raise CalibrantError(f"{file} is larger than the limit of {limit >> 20} MiB. Check that it is the right file.")
    return file.read_bytes()


def file_digest(path: PathLike) -> str:
    with existing_file(path).open("rb") as content:
        return hashlib.file_digest(content, xxhash.xxh3_64).hexdigest()


def decode_text(content: bytes, origin: object) -> str:
    """The text of UTF-8 bytes, or of UTF-16 ones that begin with a byte order mark. `origin` names them in errors."""
    try:
        text, _ = webencodings.decode(content, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        raise CalibrantError(f"{origin} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    return text


def read_text(path: PathLike, limit: int = MAX_TEXT_BYTES) -> str:
    """The text of a file of at most `limit` bytes, with its line ends as they are."""
    return decode_text(read_bytes(path, limit), path)


def parse_json(text: str, origin: object) -> Any:
    """The document in a JSON text, shallow enough to be walked by recursion. `origin` names it in errors."""
    too_deep = f"{origin} is nested more than {MAX_NESTING} levels deep. Check that it is the right file."
    try:
        document = json.loads(text)
    except RecursionError:
        raise CalibrantError(too_deep) from None
    except ValueError as error:
        raise CalibrantError(f"{origin} is not valid JSON: {error}. Correct it or write it again.") from error
    if _nesting(document) > MAX_NESTING:
        raise CalibrantError(too_deep)
    return document


def _nesting(document: Any) -> int:
    """How many levels of lists and objects a JSON document has."""
    levels = 0
    items = [document]
    while containers := [item for item in items if isinstance(item, dict | list)]:
        levels += 1
        items = []
        for container in containers:
            items.extend(container.values() if isinstance(container, dict) else container)
    return levels


def read_json(path: PathLike, limit: int = MAX_TEXT_BYTES) -> Any:
    """The document in a JSON file of at most `limit` bytes."""
    return parse_json(read_text(path, limit), path)


def check_version(found: object, newest: int, origin: object) -> None:
    """Raise unless `found` is a format version from 1 to `newest`. `origin` names the file in errors."""
    if type(found) is not int or found < 1:
        raise CalibrantError(f"{origin} has no valid format version ({found!r}). Write the file again.")
    if found > newest:
        raise CalibrantError(
            f"{origin} has format version {found}, newer than this Calibrant reads ({newest}). Upgrade Calibrant."
        )


def suffix_of(path: Any) -> str:
    """In lower case; empty for anything but a path."""
    return Path(path).suffix.lower() if isinstance(path, str | os.PathLike) else ""
