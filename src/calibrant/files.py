"""Reading and writing files safely: bounded, tolerant of editors, and never half-written."""

import codecs
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import webencodings

from calibrant.errors import CalibrantError

PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 64 << 20
MAX_NESTING = 64


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block succeeds; a failure leaves `path` as it was."""
    target = Path(path)
    if target.is_dir():
        raise CalibrantError(f"{target} is a folder. Give the name of the file to write.")
    temporary = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise CalibrantError(
            f"Cannot write {target}: {error.strerror or error}. Free some space or choose another path."
        ) from error


def write_text(path: PathLike, text: str) -> None:
    with atomic_write(path) as temporary:
        temporary.write_bytes(text.encode())


def refuse_overwrite(output: PathLike, inputs: Iterable[PathLike]) -> None:
    """Raise if `output` is one of `inputs`, under any name or link."""
    for source in inputs:
        if Path(output).exists() and Path(source).exists() and Path(output).samefile(source):
            raise CalibrantError(f"Writing {output} would overwrite the input {source}. Choose another output path.")


def check_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    """Raise before the work, rather than after it, if an output cannot be written or would replace another file."""
    targets, sources = [Path(path) for path in outputs if path], [path for path in inputs if path]
    for target in targets:
        refuse_overwrite(target, sources)
        if sum(target.resolve() == other.resolve() for other in targets) > 1:
            raise CalibrantError(f"{target} is given for two outputs. Give each its own path.")
        if target.is_dir():
            raise CalibrantError(f"{target} is a folder. Give the name of the file to write.")
        folder = next(parent for parent in target.absolute().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise CalibrantError(f"Cannot write {target}: {folder} is not a writable folder. Choose another path.")


def existing_file(path: PathLike) -> Path:
    file = Path(path)
    if not file.is_file():
        problem = "is not a file" if file.exists() else "does not exist"
        raise CalibrantError(f"{file} {problem}. Check the path.")
    if not os.access(file, os.R_OK):
        raise CalibrantError(f"{file} cannot be read. Check its permissions.")
    return file


def read_bytes(path: PathLike, limit: int = MAX_TEXT_BYTES) -> bytes:
    file = existing_file(path)
    if file.stat().st_size > limit:
        raise CalibrantError(f"{file} is larger than the limit of {limit >> 20} MiB. Check that it is the right file.")
    return file.read_bytes()


def encoding_of(start: bytes) -> str:
    """The codec for text that begins with these bytes: UTF-16 if a byte order mark says so, otherwise UTF-8."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def decode_text(content: bytes, origin: object) -> str:
    """The text of UTF-8 bytes, or of UTF-16 ones that begin with a byte order mark. `origin` names them in errors."""
    try:
        text, _ = webencodings.decode(content, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        raise CalibrantError(f"{origin} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    return text


def read_text(path: PathLike, limit: int = MAX_TEXT_BYTES) -> str:
    return decode_text(read_bytes(path, limit), path)


def parse_json(text: str, origin: object) -> Any:
    too_deep = CalibrantError(
        f"{origin} is nested more than {MAX_NESTING} levels deep. Check that it is the right file."
    )
    try:
        document = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise CalibrantError(f"{origin} is not valid JSON: {error}. Correct it or write it again.") from error
    level = [document]
    for _ in range(MAX_NESTING):
        children = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return document
    raise too_deep


def read_json(path: PathLike, limit: int = MAX_TEXT_BYTES) -> Any:
    return parse_json(read_text(path, limit), path)


def check_version(found: object, newest: int, origin: object) -> None:
    if type(found) is not int or found < 1:
        raise CalibrantError(f"{origin} has no valid format version ({found!r}). Write the file again.")
    if found > newest:
        raise CalibrantError(
            f"{origin} has format version {found}, newer than this Calibrant reads ({newest}). Upgrade Calibrant."
        )
