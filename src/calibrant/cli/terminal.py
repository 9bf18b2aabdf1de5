"""Results go to standard output; progress and messages go to standard error."""

import json
import logging
import math
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from calibrant.cli.displays import Bars, Lines
from calibrant.errors import CalibrantWarning, printable
from calibrant.support.progress import LOGGER, listening

_BOLD = "\x1b[1m"
_RESET = "\x1b[0m"
_STYLES = {"error": "\x1b[1;31m", "warning": "\x1b[1;33m"}  # bold red, and bold yellow
_WIDEST_COLUMN = 60  # a longer cell pushes only its own row aside


def say(kind: str, message: str) -> None:
    """One line on standard error, such as "warning: ..."."""
    label = f"{kind}:"
    if sys.stderr.isatty():
        label = _STYLES.get(kind, _BOLD) + label + _RESET
    print(label, printable(" ".join(message.splitlines())), file=sys.stderr)


@contextmanager
def reporting() -> Iterator[None]:
    """Prints each warning once and each announcement, and shows the progress of long steps."""
    said: set[str] = set()

    def show(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if issubclass(category, CalibrantWarning) and str(message) not in said:
            said.add(str(message))
            say("warning", str(message))

    with warnings.catch_warnings(action="always", category=CalibrantWarning), ExitStack() as stack:
        warnings.showwarning = show
        stack.callback(LOGGER.setLevel, LOGGER.level)
        LOGGER.setLevel(logging.INFO)
        LOGGER.addHandler(announcer := _Announcer())
        stack.callback(LOGGER.removeHandler, announcer)
        display = Bars() if sys.stderr.isatty() else Lines(lambda line: say("progress", line))
        stack.callback(display.close)
        stack.enter_context(listening(display.update))
        yield


class _Announcer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say("note", record.getMessage())


def print_json(document: Any) -> None:
    print(json.dumps(_finite(document), indent=2, allow_nan=False))


def print_document(document: Mapping[str, Any]) -> None:
    """Plain values line by line, and then lists of records as tables."""
    tables = {key: value for key, value in document.items() if isinstance(value, list)}
    for key, value in document.items():
        if key not in tables:
            print(f"{key.replace('_', ' ')}: {_cell(value)}")
    for key, records in tables.items():
        if records:
            print(f"\n{key} ({len(records)}):")
            _print_table(records)


def _print_table(records: Sequence[Mapping[str, Any]]) -> None:
    rows = [list(records[0].keys())]
    for record in records:
        rows.append([_cell(value) for value in record.values()])
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        print("  " + "  ".join(cells).rstrip())


def _cell(value: Any) -> str:
    if value is None:
        return "?"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_cell, value))}]"
    if isinstance(value, float):
        return f"{value:.5g}"
    return printable(str(value))


def _finite(value: Any) -> Any:
    """With null for NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
