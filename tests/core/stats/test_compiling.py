import errno
import os
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest
from numba.core import caching

import calibrant
from calibrant.support.progress import listening


@pytest.fixture
def fresh_kernel(tmp_path, monkeypatch):
    """Defines the same kernel anew, as each run of a program does."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    source = tmp_path / "loops.py"
    source.write_text("from calibrant.core.stats import kernel\n\n@kernel\ndef double(x):\n    return 2 * x\n")

    def define():
        double = runpy.run_path(str(source))["double"]
        double.py_func.__globals__["__name__"] = __name__  # Numba imports this module to load the cached code
        return double

    return define


def reports_of(function):
    reports = []
    with listening(lambda *report: reports.append(report)), ThreadPoolExecutor(1) as another_thread:
        assert another_thread.submit(function, 21).result() == 42
    return reports


def test_compiling_is_reported_only_when_it_happens(fresh_kernel):
    step = "Compiling loops (first run only)"
    assert reports_of(fresh_kernel()) == [(step, 0, 1), (step, 1, 1)]
    assert reports_of(fresh_kernel()) == []


def test_other_peoples_compiling_is_not_reported():
    assert reports_of(numba.njit(lambda x: 2 * x)) == []


@pytest.mark.parametrize(("action", "number"), [("save", errno.ENOSPC), ("load", errno.EACCES)])
def test_a_cache_that_fails_costs_only_time(fresh_kernel, monkeypatch, action, number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(caching.IndexDataCacheFile, action, fail)
    assert fresh_kernel()(21) == 42


def test_an_install_with_nowhere_to_cache_works_and_names_the_remedy(tmp_path):
    package = tmp_path / "calibrant"
    shutil.copytree(Path(calibrant.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "core" / "stats" / "__pycache__").write_text("a file, so that not even root can write into it")
    not_a_folder = str(package / "version.py")
    places = {"HOME": not_a_folder, "XDG_CACHE_HOME": not_a_folder, "NUMBA_CACHE_DIR": "", "PYTHONPATH": str(tmp_path)}
    program = """
import numpy
from calibrant.support.progress import listening
from calibrant.core.stats import kernels
keys = numpy.zeros(1, numpy.uint64)
with listening(print):
    kernels.row_keys(numpy.uint64(0), keys)
assert keys[0]
"""
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | places, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "set NUMBA_CACHE_DIR" in done.stdout
