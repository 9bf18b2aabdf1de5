"""Shows the progress of long steps: as bars on a terminal, and as plain lines in a pipe or a log."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

_SECONDS_BETWEEN_LINES = 10.0


class Bars:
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
        self._lock = threading.Lock()  # any thread may report

    def update(self, step: str, done: int, total: int | None) -> None:
        with self._lock:
            self._show(step, done, total)

    def _show(self, step: str, done: int, total: int | None) -> None:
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


class _Step(NamedTuple):
    started: float
    done: int
    total: int | None


class Lines:
    """Tells now and then which step is running. A timer prints the lines, since one item can take minutes."""

    def __init__(self, print_line: Callable[[str], None]) -> None:
        self._print_line = print_line
        self._steps: dict[str, _Step] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._timer = threading.Thread(target=self._print_until_closed, daemon=True)
        self._timer.start()

    def update(self, step: str, done: int, total: int | None) -> None:
        with self._lock:
            started = self._steps[step].started if done and step in self._steps else time.monotonic()
            self._steps.pop(step, None)
            if done != total:
                self._steps[step] = _Step(started, done, total)

    def close(self) -> None:
        self._closed.set()
        self._timer.join()

    def _print_until_closed(self) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_LINES):
            with self._lock:
                latest = next(reversed(self._steps.items()), None)
            if latest:
                self._print_line(_described(*latest))


def _described(name: str, step: _Step) -> str:
    seconds = f"{time.monotonic() - step.started:.0f} s"
    if step.total == 1:
        return f"{name}: {seconds}"
    count = f"{step.done} done" if step.total is None else f"{step.done} of {step.total}"
    return f"{name}: {count}, {seconds}"
