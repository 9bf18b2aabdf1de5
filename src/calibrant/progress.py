"""Progress reports from long steps. They go nowhere unless a display is listening."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
Listener = Callable[[str, int, int | None], None]  # step, items done, total if known

_listener: ContextVar[Listener | None] = ContextVar("progress listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def track(items: Iterable[T], step: str, total: int | None = None) -> Iterator[T]:
    report = _listener.get() or (lambda *_: None)
    done = 0
    report(step, done, total)
    for done, item in enumerate(items, 1):
        yield item
        report(step, done, total)
    report(step, done, done)
