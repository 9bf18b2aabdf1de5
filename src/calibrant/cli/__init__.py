"""The command line: parsing and printing. Commands import what they need when they run."""

import errno
import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError

from calibrant.cli import commands, one
from calibrant.cli.demo import demo
from calibrant.cli.terminal import reporting, say
from calibrant.errors import CalibrantError
from calibrant.version import __version__

BAD_INPUT, INTERRUPTED = 2, 130

app = App(
    name="calibrant", version=__version__, help="Post-training quantization that is accurate and shows the evidence."
)
for order, command in enumerate(commands.ALL):
    app.command(command, sort_key=order)
app.command(demo)
app.command(one.app)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        tokens = None if arguments is None else [str(argument) for argument in arguments]
        command, bound, _ = app.parse_args(tokens, exit_on_error=False, print_error=False)
        with reporting():
            return command(*bound.args, **bound.kwargs) or 0
    except CycloptsError as error:
        say("error", f"{error} See --help.")
    except CalibrantError as error:
        say("error", str(error))
    except MemoryError:
        say("error", "Out of memory. Give a smaller --batch-size, or fewer --workers.")
    except OSError as error:
        if error.errno == errno.EPIPE:  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        say("error", f"{error}. Check the path and its permissions.")
    except KeyboardInterrupt:
        say("error", "Interrupted.")
        return INTERRUPTED
    return BAD_INPUT
