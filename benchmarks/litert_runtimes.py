"""Runs .tflite files on recordings, in floats whatever their types. The last output feeds a second input."""

from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context

import numpy as np
from ai_edge_litert.interpreter import Interpreter


class OnLiteRt:
    def __init__(self, content):
        self.content = content
        self.interpreter = Interpreter(model_content=content, num_threads=1)
        self.interpreter.allocate_tensors()
        self._inputs = self.interpreter.get_input_details()
        self._outputs = self.interpreter.get_output_details()

    def calls(self, recordings):
        """The inputs of each call, and its outputs without the state."""
        for recording in recordings:
            self._reset()
            states = [np.zeros(details["shape"], np.float32) for details in self._inputs[1:]]
            for frame in recording:
                given = [frame, *states]
                results = self._invoke(list(map(_codes, given, self._inputs)))
                results = list(map(_floats, results, self._outputs))
                states = [results.pop() for _ in states]
                yield given, results

    def outputs(self, recordings):
        return [np.concatenate(parts) for parts in zip(*(each for _, each in self.calls(recordings)), strict=True)]

    def _reset(self):
        self.interpreter.reset_all_variables()

    def _invoke(self, arrays):
        for details, array in zip(self._inputs, arrays, strict=True):
            self.interpreter.set_tensor(details["index"], array)
        self.interpreter.invoke()
        return [self.interpreter.get_tensor(details["index"]) for details in self._outputs]


class _OnMicro(OnLiteRt):
    def __init__(self, content):
        from tflite_micro import runtime

        super().__init__(content)
        self._micro = runtime.Interpreter.from_bytes(content, arena_size=64 << 20)

    def _reset(self):
        self._micro.reset()

    def _invoke(self, arrays):
        for index, array in enumerate(arrays):
            self._micro.set_input(np.ascontiguousarray(array), index)
        self._micro.invoke()
        return [self._micro.get_output(index) for index in range(len(self._outputs))]


def on_micro(content, recordings):
    """The outputs, or None if it does not run there. Its kernels can abort, so it gets a process of its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        try:
            return pool.submit(_outputs_on_micro, content, recordings).result()
        except (BrokenProcessPool, RuntimeError):
            return None


def _outputs_on_micro(content, recordings):
    return _OnMicro(content).outputs(recordings)


def _codes(array, details):
    scale, zero_point = details["quantization"]
    if not scale:
        return array
    limits = np.iinfo(details["dtype"])
    return np.clip(np.rint(array / scale) + zero_point, limits.min, limits.max).astype(limits.dtype)


def _floats(array, details):
    scale, zero_point = details["quantization"]
    return (array.astype(np.float32) - zero_point) * np.float32(scale) if scale else array
