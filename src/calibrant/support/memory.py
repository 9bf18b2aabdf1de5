"""Gives freed memory back to the system, so that one step's peak does not add to the next one's."""

import ctypes
import platform

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def release_memory() -> None:
    """glibc keeps the holes between small objects that last. Other allocators need no help."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
