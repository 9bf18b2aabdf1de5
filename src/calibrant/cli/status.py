"""Exit statuses, and the signals that end a run."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SUCCESS = 0
CHECK_FAILED = 1  # a collapsed model, or a check or budget that failed or could not be shown
BAD_INPUT = 2

_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Terminated(KeyboardInterrupt):
    """Unwinds a run as Ctrl-C does, so that it saves its checkpoint and removes its temporary files."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


def status_after(interrupt: KeyboardInterrupt) -> int:
    """As a shell reports a process that a signal ended: 130 after Ctrl-C, 143 after SIGTERM."""
    return 128 + (interrupt.number if isinstance(interrupt, Terminated) else signal.SIGINT)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Turns SIGTERM and SIGHUP into `Terminated`. One that is ignored or handled already, as under nohup, stays so."""

    def terminate(number: int, _frame: object) -> None:
        raise Terminated(number)

    taken = []
    if threading.current_thread() is threading.main_thread():
        taken = [number for number in _ENDING_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, terminate)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
