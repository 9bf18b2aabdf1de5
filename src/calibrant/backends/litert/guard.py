"""Tries a model in another process first. LiteRT's kernels trust a file: a bad one can abort them, or loop for ever."""

from __future__ import annotations

import atexit
import contextlib
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from calibrant.backends.litert import trial
from calibrant.errors import CalibrantError

MAX_SECONDS = 120  # for one batch


class _Guard:
    """Keeps one process for all trials, since starting it takes far longer than most of them."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def try_out(self, content: bytes, keeps_all: bool, arrays: Sequence[np.ndarray], name: str, origin: str) -> None:
        """Raise if running the model on these inputs would take the process down. The texts name both in errors."""
        with self._lock, tempfile.TemporaryDirectory(prefix="calibrant-") as folder:
            Path(folder, "model").write_bytes(content)
            for index, array in enumerate(arrays):
                np.save(Path(folder, f"{index}.npy"), array, allow_pickle=False)
            started = time.monotonic()
            survived = False
            try:
                survived = self._ask(json.dumps({"folder": folder, "keeps_all": keeps_all, "seconds": MAX_SECONDS}))
            finally:
                if not survived:
                    self._stop()
        if survived:
            return
        if time.monotonic() - started >= MAX_SECONDS:
            raise CalibrantError(
                f"{name} ran for longer than the limit of {MAX_SECONDS} seconds on {origin}. "
                "Check its loops, or give smaller batches."
            )
        raise CalibrantError(
            f"{name} crashes LiteRT's interpreter on {origin}. It is damaged or needs more memory: "
            "convert it again, or give smaller batches."
        )

    def _ask(self, request: str) -> bool:
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", trial.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                errors="replace",
            )
        assert self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(request, file=self._process.stdin, flush=True)
        return "survived\n" in self._process.stdout

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None


try_out = _Guard().try_out
