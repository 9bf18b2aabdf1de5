"""What Calibrant raises and warns, and helpers that word the common cases."""

import difflib
import importlib
import warnings
from collections.abc import Iterable, Sequence
from types import ModuleType


class CalibrantError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class CalibrantWarning(UserWarning):
    """The run goes on, but its input or its result deserves a look."""


def warn(message: str) -> None:
    """Issue a `CalibrantWarning`. The message names the cause and the remedy."""
    warnings.warn(message, CalibrantWarning, stacklevel=3)


def printable(text: str) -> str:
    """The text with control characters spelt out, so that a name from a model cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def choose(what: str, given: object, known: Iterable[str]) -> str:
    """The one of `known` that `given` names, in any letter case.

    Args:
        what: What is being chosen, for the error: "Unknown <what> ...".
        given: What the user wrote.
        known: The valid names. The error lists them, and suggests the closest.
    """
    names = list(known)
    for name in names:
        if name.lower() == str(given).strip().lower():
            return name
    raise CalibrantError(f"Unknown {what} {given!r}.{suggestion(str(given), names)} Choose from: {', '.join(names)}.")


def suggestion(given: str, known: Iterable[str]) -> str:
    """A question that offers the known name closest to `given`, after a space; empty if none is close."""
    close = difflib.get_close_matches(given, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error that says to install Calibrant's `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise CalibrantError(
            f"This needs {module}, which did not import ({error}). "
            f"Install Calibrant's '{extra}' extra: pip install '.[{extra}]' in its source folder."
        ) from error


def some_names(names: Sequence[str], most: int = 10) -> str:
    """The first `most` names, quoted, and how many more there are."""
    listed = ", ".join(map(repr, names[:most]))
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed
