"""A program that runs one model in TFLite Micro for `micro.py`, since its kernels abort where they find fault.

It reads pickled requests and answers each: first the model, then a call's inputs, or None to reset the state. The
runtime's own messages go to the standard error. It imports nothing of Calibrant.
"""

import faulthandler
import os
import pickle
import sys

_ARENA_BYTES = 256 << 20  # only what the model needs of it is ever touched


def _serve(seconds: float) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    faulthandler.dump_traceback_later(seconds, exit=True)
    from tflite_micro import runtime

    content, outputs = pickle.load(sys.stdin.buffer)
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=_ARENA_BYTES)
    interpreter.print_allocations()
    results: list[object] = []
    while True:
        pickle.dump(results, answers)
        answers.flush()
        inputs = pickle.load(sys.stdin.buffer)
        if inputs is None:  # its own reset covers variable tensors, and not resource variables
            interpreter = runtime.Interpreter.from_bytes(content, arena_size=_ARENA_BYTES)
            continue
        for index, array in enumerate(inputs):
            interpreter.set_input(array, index)
        interpreter.invoke()
        results = [interpreter.get_output(index) for index in range(outputs)]


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
