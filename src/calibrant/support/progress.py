"""Progress reports from long steps. They go nowhere unless a display is listening."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
Listener = Callable[[str, int, int | None], None]
"""Called with a step's name, the items done, and their total if it is known. A step ends when the two are equal."""

LOGGER = logging.getLogger("calibrant")

_listener: ContextVar[Listener | None] = ContextVar("progress listener", default=None)
_all_listeners: list[Listener] = []


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send `listener` the steps that this thread tracks, and whatever any thread broadcasts."""
    token = _listener.set(listener)
    _all_listeners.append(listener)
    try:
        yield
    finally:
        _all_listeners.remove(listener)
        _listener.reset(token)


def track(items: Iterable[T], step: str, total: int | None = None) -> Iterator[T]:
    """Yield the items, and report each as done when the next is asked for.

    Args:
        items: What the step works through.
        step: Its name, as the user is to read it.
        total: How many items there are, if that is known.
    """
    listener = _listener.get()
    if listener is None:
        yield from items
        return
    done = 0
    listener(step, done, total)
    for item in items:
        yield item
        done += 1
        listener(step, done, total)
    if done != total:
        listener(step, done, done)


@contextmanager
def working_on(step: str) -> Iterator[None]:
    """Report a step that has no items to count. It also serves as a decorator."""
    listener = _listener.get()
    if listener is None:
        yield
        return
    listener(step, 0, 1)
    try:
        yield
    finally:
        listener(step, 1, 1)


def announce(message: str) -> None:
    """Tell the user what lies ahead. The command line prints it; in Python it is logged at the level INFO."""
    LOGGER.info(message)


def broadcast(step: str, done: int, total: int | None) -> None:
    """Report a step that holds up the whole process, from whichever thread it happens on."""
    for listener in list(_all_listeners):
        listener(step, done, total)
