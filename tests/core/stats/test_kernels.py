import re

import numba
import numpy as np

from calibrant.core.stats import kernels


def test_counting_vectorizes():
    """Small edits can stop it, and nothing but the time would show."""
    options = {name: kernels.count.targetoptions[name] for name in ("fastmath", "error_model")}
    fresh = numba.njit(**options)(kernels.count.py_func)  # cached code cannot be inspected
    fresh(np.frombuffer(bytes(16), "f"), np.zeros(kernels.BINS, np.uint32))
    (code,) = fresh.inspect_llvm().values()
    assert re.search(r"fadd [a-z ]*<(vscale x )?\d+ x double>", code)


def test_row_keys_are_splitmix64():
    keys = np.empty(3, np.uint64)
    kernels.row_keys(np.uint64(0), keys)
    assert keys.tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
