"""`LiteRtSession`: a model loaded into LiteRT's interpreter."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from calibrant.backends.litert.graph import DTYPES, Graph, Subgraph, Tensor
from calibrant.backends.litert.guard import try_out
from calibrant.backends.litert.mediapipe import needs_delegate, with_builtin_convolutions
from calibrant.backends.litert.packing import pack
from calibrant.backends.litert.schema import TFLITE
from calibrant.backends.litert.trial import invoke, open_interpreter
from calibrant.data import Feed
from calibrant.errors import CalibrantError, import_extra, printable


def runtime_name() -> str:
    return f"LiteRT {import_extra('ai_edge_litert', 'litert').__version__}"


class LiteRtSession:
    """A model in LiteRT's interpreter, for one thread at a time. Each call continues from the last one's state.

    Floats that it is given for an integer input are rounded to that input's grid.
    """

    def __init__(self, graph: Graph, content: bytes, name: str, keeps_all: bool = False) -> None:
        import_extra("ai_edge_litert.interpreter", "litert")
        self._graph = graph
        self._content = content
        self._name = name
        self._keeps_all = keeps_all
        self._loops = any(operator.code.endswith("WHILE") for operator in graph.operators)
        self._has_variables = any(tensor.is_variable for tensor in graph.tensors.values())
        self._has_resources = any(operator.code == "ASSIGN_VARIABLE" for operator in graph.operators)
        self._tried: set[object] = set()
        self._interpreter: Any = None
        self._input_numbers: list[int] = []
        self._output_numbers: list[int] = []
        self._shapes: list[tuple[int, ...]] | None = None  # those that the interpreter is set up for

    @classmethod
    def keeping_all(cls, graph: Graph, name: str) -> LiteRtSession:
        """A session from which any tensor of the main subgraph can be fetched after a run."""
        graph = with_builtin_convolutions(graph)
        if not needs_delegate(graph):
            return cls(graph, pack(graph, TFLITE), name, keeps_all=True)
        # A delegate keeps only outputs. The tensors' numbers stay as they are.
        main = graph.main
        computed = (name for operator in main.operators for name in operator.outputs)
        with_all = replace(main, outputs=tuple(dict.fromkeys([*main.outputs, *filter(None, computed)])))
        graph = graph.starting_at(with_all)
        return cls(graph, pack(graph, TFLITE), name)

    def __call__(self, feed: Feed, origin: str) -> dict[str, np.ndarray]:
        """The outputs by name, with integer codes turned into the floats that they stand for."""
        main = self._graph.main
        if len(feed) != len(main.inputs) and (missing := [name for name in main.inputs if name not in feed]):
            raise CalibrantError(f"{origin} lacks the input {missing[0]!r} of {self._name}. Check the paths.")
        self.invoke(in_order(main, feed), origin)
        return {
            name: self._value(name, number) for name, number in zip(main.outputs, self._output_numbers, strict=True)
        }

    def reset(self) -> None:
        """Go back to the initial state."""
        if self._has_resources:
            self._interpreter = None
        elif self._has_variables and self._shapes is not None:
            self._interpreter.reset_all_variables()

    def fetch(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """The values of these tensors, where they are numbers, as the last run left them."""
        numbers = self._graph.main.tensor_numbers
        return {name: self._value(name, numbers[name]) for name in names if self._graph.tensors[name].type in DTYPES}

    def invoke(self, inputs: Sequence[np.ndarray], origin: str) -> None:
        """Run the model on its inputs, in order. `origin` names them in errors."""
        tensors = [self._graph.tensors[name] for name in self._graph.main.inputs]
        arrays = [as_input(tensor, array) for tensor, array in zip(tensors, inputs, strict=True)]
        shapes = [array.shape for array in arrays]
        self._try_first(arrays, origin)
        try:
            if self._interpreter is None:
                self._open()
            resize = shapes != self._shapes
            self._shapes = None
            invoke(self._interpreter, self._input_numbers, arrays, resize)
            self._shapes = shapes
        except (RuntimeError, ValueError) as error:
            remedy = "Check that the file is whole, and has only operators that LiteRT has built in."
            if "custom op" in str(error):
                remedy = "Its weights can still be rounded: give --activations none, and no data."
            elif shapes != [tensor.shape for tensor in tensors]:
                remedy = "If it takes only the shapes that it was converted with, give those, or --batch-size 1."
            cause = printable(" ".join(str(error).split())).rstrip(".")
            raise CalibrantError(f"LiteRT cannot run {self._name} on {origin}: {cause}. {remedy}") from error

    def _try_first(self, arrays: Sequence[np.ndarray], origin: str) -> None:
        """Kernels are set up by the inputs' shapes. Whether a loop ends also depends on their values."""
        key = tuple((array.shape, self._loops and xxhash.xxh3_64_intdigest(array.tobytes())) for array in arrays)
        if key not in self._tried:
            try_out(self._content, self._keeps_all, arrays, self._name, origin)
            self._tried.add(key)

    def _open(self) -> None:
        self._interpreter = open_interpreter(self._content, self._keeps_all)
        self._input_numbers = [details["index"] for details in self._interpreter.get_input_details()]
        self._output_numbers = [details["index"] for details in self._interpreter.get_output_details()]
        self._shapes = None

    def _value(self, name: str, number: int) -> np.ndarray:
        tensor = self._graph.tensors[name]
        try:
            values = np.asarray(self._interpreter.get_tensor(number))
        except ValueError:  # it is empty, so it got no memory
            values = np.zeros(0, DTYPES.get(tensor.type, object))
        grid = tensor.grid
        return grid.dequantize(values) if grid else values


def in_order(subgraph: Subgraph, feed: Feed) -> list[np.ndarray]:
    """The arrays for the subgraph's inputs: by name, or by position if another tool has renamed the inputs."""
    is_named = feed.keys() >= set(subgraph.inputs)
    return [feed[name] for name in subgraph.inputs] if is_named else list(feed.values())


def as_input(tensor: Tensor, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "O":
        return np.char.encode(array.astype(str))
    grid = tensor.grid
    return grid.quantize(array) if grid and array.dtype.kind == "f" else array
