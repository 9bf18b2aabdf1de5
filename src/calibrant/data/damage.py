"""Turns whatever a library raises on a damaged data file into an error that names the file."""

import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np
import safetensors

from calibrant.data.item import Lazy
from calibrant.errors import CalibrantError

MAX_ARRAYS = 100_000
_DAMAGE = (
    ArithmeticError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    SyntaxError,  # a .npy header is a Python literal
    TokenError,
    TypeError,
    ValueError,
    safetensors.SafetensorError,
    zipfile.BadZipFile,
    zlib.error,
)


@contextmanager
def reporting_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except CalibrantError:
        raise
    except _DAMAGE as error:
        raise CalibrantError(
            f"{file} is damaged, truncated or not a {file.suffix} file ({error}). Write it again."
        ) from error


def lazy_in_file(file: Path, shape: Sequence[int], read: Callable[[int, int], np.ndarray]) -> Lazy:
    """A `Lazy` that reports damage found when it is read, which is long after its file was opened."""

    def read_or_report(start: int, stop: int) -> np.ndarray:
        with reporting_damage(file):
            return read(start, stop)

    return Lazy(tuple(shape), read_or_report)


def check_array_count(file: Path, entries: Sized) -> None:
    if len(entries) > MAX_ARRAYS:
        raise CalibrantError(f"{file} holds more than the limit of {MAX_ARRAYS} arrays. Store one array per input.")
