"""The command line: parsing and printing.

A command's docstring is its help. Commands import what they need when they run, so that help comes at once.
"""

import errno
import os
import sys
from collections.abc import Callable, Sequence

from cyclopts import App, CycloptsError

from calibrant.cli import measuring, one, quantizing, statistics
from calibrant.cli.demo import demo
from calibrant.cli.inspecting import inspect
from calibrant.cli.status import BAD_INPUT, SUCCESS, status_after, unwinding_on_signals
from calibrant.cli.terminal import reporting, say
from calibrant.errors import CalibrantError
from calibrant.version import __version__

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_COMMANDS: tuple[Callable[..., int | None], ...] = (
    quantizing.quantize,
    statistics.calibrate,
    statistics.merge,
    measuring.compare,
    inspect,
    statistics.export,
    measuring.check,
)

app = App(
    name="calibrant", version=__version__, help="Post-training quantization that is accurate and shows the evidence."
)
for order, command in enumerate(_COMMANDS):
    app.command(command, sort_key=order)
app.command(demo)
app.command(one.app)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, by default that of `sys.argv`, and give its exit status."""
    try:
        return _run(arguments)
    except CycloptsError as error:
        say("error", f"{error} See --help.")
    except CalibrantError as error:
        say("error", str(error))
    except MemoryError:
        say("error", "Out of memory. Give a smaller --batch-size, or fewer --workers.")
    except BrokenPipeError:  # as under `| head`
        _discard_output()
        return SUCCESS
    except OSError as error:
        say("error", _explained(error))
    except KeyboardInterrupt as interrupt:
        say("error", "Interrupted.")
        return status_after(interrupt)
    return BAD_INPUT


def _run(arguments: Sequence[str] | None) -> int:
    tokens = None if arguments is None else [str(argument) for argument in arguments]
    command, bound, _ = app.parse_args(tokens, exit_on_error=False, print_error=False)
    with unwinding_on_signals(), reporting():
        status = command(*bound.args, **bound.kwargs) or SUCCESS
    try:
        sys.stdout.flush()  # here a failure can still be explained
    except OSError:
        _discard_output()
        raise
    return status


def _explained(error: OSError) -> str:
    if error.errno in _NO_ROOM:
        return (
            f"Cannot write: {error.strerror}. Free some space where the output goes and in the temporary folder, "
            "or set TMPDIR to one with more room."
        )
    return f"{error}. Check the path and its permissions."


def _discard_output() -> None:
    """Python flushes standard output again as it exits, which would fail with a traceback."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
