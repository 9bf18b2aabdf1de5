"""`MicroSession`: a model loaded into TFLite Micro, whose kernels are not LiteRT's."""

from __future__ import annotations

import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import IO, Any

import numpy as np

from calibrant.backends.litert import micro_trial
from calibrant.backends.litert.graph import Graph
from calibrant.backends.litert.session import as_input, in_order
from calibrant.data import Feed
from calibrant.errors import printable
from calibrant.evaluate.second_runtime import Refusal
from calibrant.evaluate.wording import megabytes

MICRO = "TFLite Micro"
_MOST_BYTES = 16 << 20  # of a file; no microcontroller holds more, and the reference kernels are slow
_MOST_SECONDS = 60


def may_run_on_micro(content: bytes) -> bool:
    return len(content) <= _MOST_BYTES and find_spec("tflite_micro") is not None


@contextmanager
def on_micro(graph: Graph, content: bytes) -> Iterator[MicroSession]:
    """Raises `Refusal` if the model does not load there, and so does a call that fails."""
    command = [sys.executable, "-P", micro_trial.__file__, str(_MOST_SECONDS)]
    with tempfile.TemporaryFile("w+", errors="replace") as messages:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=messages)
        try:
            yield MicroSession(graph, content, process, messages)
        finally:
            process.kill()
            process.communicate()


class MicroSession:
    """Each call continues from the state that the last one left."""

    def __init__(self, graph: Graph, content: bytes, process: subprocess.Popen[bytes], messages: IO[str]) -> None:
        self._graph = graph
        self._process = process
        self._messages = messages
        self._ask((content, len(graph.main.outputs)))
        arena = re.search(r"Arena allocation total (\d+) bytes", self._said())
        self.note = f"an arena of {megabytes(int(arena[1]))}" if arena else "the arena's size is not known"

    def __call__(self, feed: Feed, origin: str) -> dict[str, np.ndarray]:
        """Its shapes are fixed, so a larger batch is run in parts."""
        main = self._graph.main
        inputs = [self._graph.tensors[name] for name in main.inputs]
        arrays = list(map(as_input, inputs, in_order(main, feed)))
        counts = [max(array.size // max(tensor.size, 1), 1) for tensor, array in zip(inputs, arrays, strict=True)]
        calls = []
        for part in range(max(counts, default=1)):
            parts = (
                np.array_split(array, count)[part % count] if count > 1 else array
                for array, count in zip(arrays, counts, strict=True)
            )
            calls.append(self._ask([np.array(array, order="C") for array in parts]))
        outputs = {}
        for name, *results in zip(main.outputs, *calls, strict=True):
            values = np.concatenate(list(map(np.atleast_1d, results)))
            grid = self._graph.tensors[name].grid
            outputs[name] = grid.dequantize(values) if grid else values
        return outputs

    def reset(self) -> None:
        self._ask(None)

    def _ask(self, request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError) as error:
            self._process.wait()
            raise Refusal(self._cause()) from error

    def _said(self) -> str:
        self._messages.seek(0)
        return self._messages.read()

    def _cause(self) -> str:
        """The runtime's first complaint."""
        said = self._said()
        if "Timeout (" in said:
            return f"it takes more than {_MOST_SECONDS} seconds"
        before, _, traceback = said.partition("Traceback (most recent call last)")
        chatter = ("[RecordingMicroAllocator]", "Number of variables")
        complaints = [line for line in before.splitlines() if line.strip() and not line.startswith(chatter)]
        lines = complaints[:1] or traceback.splitlines()[-1:] or ["its kernel aborts"]
        return printable(lines[0].strip()[:200]).rstrip(".")
