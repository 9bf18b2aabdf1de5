"""Results go to standard output; progress and messages go to standard error."""

import json
import math
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from calibrant.errors import CalibrantWarning, printable
from calibrant.progress import listening

_COLOURS = {"error": "1;31", "warning": "1;33"}


def say(kind: str, message: str) -> None:
    label = f"\x1b[{_COLOURS.get(kind, '1')}m{kind}:\x1b[0m" if sys.stderr.isatty() else f"{kind}:"
    print(label, printable(" ".join(message.splitlines())), file=sys.stderr)


@contextmanager
def reporting() -> Iterator[None]:
    """Prints each warning once, and shows progress bars on a terminal."""
    said: set[str] = set()

    def show(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if issubclass(category, CalibrantWarning) and str(message) not in said:
            said.add(str(message))
            say("warning", str(message))

    with warnings.catch_warnings(action="always", category=CalibrantWarning), ExitStack() as stack:
        warnings.showwarning = show
        if sys.stderr.isatty():
            bar = _Bar()
            stack.callback(bar.close)
            stack.enter_context(listening(bar.update))
        yield


class _Bar:
    """Shown only while a step runs, so that it never covers a result."""

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        columns = (
            "{task.description}",
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
        )
        self._display = progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        self._tasks: dict[str, progress.TaskID] = {}

    def update(self, step: str, done: int, total: int | None) -> None:
        if step not in self._tasks:
            self._tasks[step] = self._display.add_task(step, total=total)
            self._display.start()
        self._display.update(self._tasks[step], completed=done)
        if done == total:
            self._display.remove_task(self._tasks.pop(step))
            if not self._tasks:
                self.close()

    def close(self) -> None:
        self._display.stop()


def print_json(document: Any) -> None:
    print(json.dumps(_finite(document), indent=2, allow_nan=False))


def print_document(document: Mapping[str, Any]) -> None:
    """Plain values line by line, and lists of records as tables."""
    tables = {key: value for key, value in document.items() if isinstance(value, list)}
    for key, value in document.items():
        if key not in tables:
            print(f"{key.replace('_', ' ')}: {_cell(value)}")
    for key, records in tables.items():
        if records:
            rows = [list(records[0]), *([_cell(value) for value in record.values()] for record in records)]
            widths = [min(max(map(len, column)), 60) for column in zip(*rows, strict=True)]
            print(f"\n{key} ({len(records)}):")
            for row in rows:
                print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


def _cell(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_cell, value))}]"
    return f"{value:.5g}" if isinstance(value, float) else "?" if value is None else printable(str(value))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
