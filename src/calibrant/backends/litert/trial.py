"""A program that runs models for `guard.py`, so that one which crashes or hangs the interpreter ends only this process.

Each line that it reads is a request in JSON, and it answers each with a line. It imports nothing of Calibrant.
"""

import contextlib
import faulthandler
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np


def open_interpreter(content: bytes, keeps_all: bool) -> Any:
    """An interpreter on one thread: the default one, or one without delegates that keeps every tensor."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    return Interpreter(
        model_content=content,
        num_threads=1,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        if keeps_all
        else OpResolverType.AUTO,
        experimental_preserve_all_tensors=keeps_all,
    )


def invoke(interpreter: Any, numbers: list[int], arrays: list[np.ndarray], resize: bool) -> None:
    """Run it with these arrays in the input tensors of these numbers."""
    if resize:
        for number, array in zip(numbers, arrays, strict=True):
            interpreter.resize_tensor_input(number, array.shape)
        interpreter.allocate_tensors()
    for number, array in zip(numbers, arrays, strict=True):
        interpreter.set_tensor(number, array)
    interpreter.invoke()


def _serve() -> None:
    for line in sys.stdin:
        request = json.loads(line)
        folder = Path(request["folder"])
        faulthandler.dump_traceback_later(request["seconds"], exit=True)
        with contextlib.suppress(RuntimeError, ValueError):  # the caller meets the same error, and reports it
            interpreter = open_interpreter((folder / "model").read_bytes(), request["keeps_all"])
            numbers = [details["index"] for details in interpreter.get_input_details()]
            invoke(interpreter, numbers, [np.load(folder / f"{index}.npy") for index in range(len(numbers))], True)
            del interpreter
        faulthandler.cancel_dump_traceback_later()
        print("survived", flush=True)


if __name__ == "__main__":
    _serve()
