"""`Network`: a prepared model as plain records."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    kind: str
    inputs: tuple[str, ...]  # "" for one left out
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    scope: int = 0  # 0 is the main graph

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""


@dataclass(frozen=True, eq=False)
class Constant:
    shape: tuple[int, ...]
    is_float: bool
    read: Callable[[], np.ndarray]
    source: str = ""  # the stored tensor that this one was computed from
    transposed: bool = False  # it is just the transpose of `source`


@dataclass(frozen=True, eq=False)
class Network:
    """Names are unique across subgraphs, whose operators come just before the one that holds them."""

    ops: list[Op]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    returned: frozenset[str]  # the outputs of the model and of its subgraphs
    floats: frozenset[str]  # float32 activations
    shapes: Mapping[str, tuple[int | None, ...]]  # where the rank is known
    constants: Mapping[str, Constant]
    fingerprint: str

    @cached_property
    def producer(self) -> dict[str, Op]:
        return {name: op for op in self.ops for name in op.outputs if name}

    @cached_property
    def readers(self) -> Mapping[str, list[Op]]:
        """The operators that read each tensor's values; asking for its shape is not reading it."""
        readers = defaultdict(list)
        for op in self.ops:
            for name in dict.fromkeys(op.inputs if op.kind not in ("Shape", "Size") else ()):
                readers[name].append(op)
        return readers

    def only_reader(self, tensor: str) -> Op | None:
        readers = self.readers[tensor]
        alone = len(readers) == 1 and tensor not in self.returned
        return readers[0] if alone and readers[0].scope == self.producer.get(tensor, readers[0]).scope else None

    def activations(self, op: Op) -> list[str]:
        return [name for name in op.inputs if name in self.floats]

    def ceiling(self, op: Op | None) -> float | None:
        """The upper bound of a Relu, or of a Clip from zero; None for any other operator."""
        if op is None or op.kind not in ("Relu", "Clip"):
            return None
        if op.kind == "Relu":
            return np.inf
        if op.input(1) not in self.constants or (op.input(2) and op.input(2) not in self.constants):
            return None
        low, high = (self.constants[name].read().item() if name else np.inf for name in (op.input(1), op.input(2)))
        return high if low == 0 < high else None

    def after_activation(self, tensor: str) -> str:
        """The output of the Relu or Clip that a runtime fuses with this tensor's producer, or else the tensor."""
        reader = self.only_reader(tensor)
        return reader.outputs[0] if reader and self.ceiling(reader) else tensor
