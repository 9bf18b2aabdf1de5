"""`kernel`: compiles a loop with Numba on first use, caches it where that is possible, and says when it compiles."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba import njit
from numba.core import caching, event

from calibrant.support.progress import broadcast

_FIRST_RUN = "Compiling loops (first run only)"
_EVERY_RUN = "Compiling loops (set NUMBA_CACHE_DIR to a writable folder to keep them)"

_step_of_kernel: dict[object, str] = {}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function of arrays and numbers. It releases the GIL, so threads run it in parallel.

    Sums may be reordered, so that they vectorize; NaN and infinity keep their meaning. Numba also compiles each NumPy
    function that a kernel calls, so plain loops make the first run shorter.
    """
    compiled: Any = njit(nogil=True, fastmath={"reassoc", "nsz"}, error_model="numpy")(function)
    try:
        compiled._cache = _OptionalCache(function)  # what `cache=True` does, with a cache that may fail
    except RuntimeError:  # Numba found no writable folder
        _step_of_kernel[compiled] = _EVERY_RUN
    else:
        _step_of_kernel[compiled] = _FIRST_RUN
    return compiled


class _OptionalCache(caching.FunctionCache):
    """A full disk, or another user's files, must cost only the time to compile."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except OSError:
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


class _CompilationReporter(event.Listener):
    """Numba sends these events only when a function is not in its cache."""

    def on_start(self, event: Any) -> None:
        if step := _step_of_kernel.get(event.data["dispatcher"]):
            broadcast(step, 0, 1)

    def on_end(self, event: Any) -> None:
        if step := _step_of_kernel.get(event.data["dispatcher"]):
            broadcast(step, 1, 1)


event.register("numba:compile", _CompilationReporter())
