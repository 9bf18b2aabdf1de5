"""Streams the lines of a text file."""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import webencodings

from calibrant.errors import CalibrantError

MAX_LINE = 16 << 20
_CHUNK_BYTES = 1 << 16


def read_lines(file: Path) -> Iterator[str]:
    """Each line, ending in "\\n" whatever the file has. It is UTF-8, unless a byte order mark says UTF-16."""
    unfinished = ""
    for text in _decoded(file):
        if "\0" in text:
            raise CalibrantError(f"{file} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
        *finished, rest = text.split("\n")
        for line in finished:
            yield f"{unfinished}{line}\n"
            unfinished = ""
        unfinished += rest
        if len(unfinished) > MAX_LINE:
            raise CalibrantError(f"{file} has a line longer than the limit of {MAX_LINE >> 20} MiB. Split it.")
    if unfinished:
        yield f"{unfinished}\n"


def _decoded(file: Path) -> Iterator[str]:
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        with file.open("rb") as stream:
            chunks = iter(partial(stream.read, _CHUNK_BYTES), b"")
            texts, _ = webencodings.iter_decode(chunks, "utf-8", errors="strict")
            yield from map(newlines.decode, texts)
            yield newlines.decode("", final=True)
    except UnicodeError as error:
        raise CalibrantError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise CalibrantError(f"{file} cannot be read ({error.strerror}). Check its permissions.") from error
