"""`Network`: a model's operators and constants, and how they are connected."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from calibrant.core.network.adaptation import Adaptation
from calibrant.core.network.operators import SHAPE_QUERIES


@dataclass(frozen=True, eq=False)
class Op:
    """One operator. Its `kind` is ONNX's name, after the domain if that is not the standard one."""

    name: str
    kind: str
    inputs: tuple[str, ...]  # "" for one that is left out
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    scope: int = 0  # numbers the graph that holds it; 0 is the main graph
    is_stepwise: bool = False  # in use it gets one row at a time, though it is observed on many

    def input(self, index: int) -> str:
        """The name of an input, or "" if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""

    @property
    def picks_nearest(self) -> bool:
        """Whether it is a Resize that only repeats or drops values."""
        return self.kind == "Resize" and self.attributes.get("mode", "nearest") == "nearest"

    @property
    def channels_last(self) -> bool:
        """Whether it works on the spatial axes of a map whose channels come last. Weights keep ONNX's layout."""
        return bool(self.attributes.get("channels_last"))

    @property
    def channel_axis(self) -> int:
        """The channel axis of a convolution's or a pool's activations."""
        return -1 if self.channels_last else 1


@dataclass(frozen=True, eq=False)
class Constant:
    """A stored tensor. It takes no memory until it is read."""

    shape: tuple[int, ...]
    is_float: bool
    read: Callable[[], np.ndarray]
    derived_from: str = ""  # the stored tensor that this one was computed from
    transposed: bool = False  # it is just the transpose of that tensor
    is_pruned: bool = False  # its zeros are not stored, so they must stay zeros

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class EntryPoint:
    """One of a model's signatures."""

    scope: int  # the graph that it starts in
    scopes: frozenset[int]  # all that it runs
    reads_from_others: bool  # a variable that another signature writes, so it cannot be observed by itself


class _Consumers(dict[str, tuple[Op, ...]]):
    def __missing__(self, tensor: str) -> tuple[Op, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Network:
    """Operators in running order. Names are unique across subgraphs, whose operators come just before their holder."""

    ops: Sequence[Op]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    returned: frozenset[str]  # the outputs of the model and of its subgraphs
    floats: frozenset[str]  # the float32 activations
    shapes: Mapping[str, tuple[int | None, ...]]  # where the rank is known; None is a free size
    constants: Mapping[str, Constant]
    fingerprint: str  # of the model as it was given
    adaptation: Adaptation = field(default_factory=Adaptation)  # what was then changed for its target
    signatures: Mapping[str, EntryPoint] = field(default_factory=dict)  # by name, if it has several

    @cached_property
    def producer(self) -> Mapping[str, Op]:
        """The operator that makes each tensor."""
        return {name: op for op in self.ops for name in op.outputs if name}

    @cached_property
    def consumers(self) -> Mapping[str, tuple[Op, ...]]:
        """The operators that read each tensor's values. Asking for its shape is not reading it."""
        consumers = _Consumers()
        for op in self.ops:
            if op.kind not in SHAPE_QUERIES:
                for name in dict.fromkeys(op.inputs):
                    consumers[name] += (op,)
        return consumers

    @cached_property
    def weight_count(self) -> int:
        """The number of stored values, without those that were computed from other stored ones."""
        originals = (constant for constant in self.constants.values() if constant.derived_from not in self.constants)
        return sum(constant.size for constant in originals)

    def only_consumer(self, tensor: str) -> Op | None:
        """The operator that reads a tensor, if nothing else sees it and both lie in the same graph."""
        consumers = self.consumers[tensor]
        if len(consumers) != 1 or tensor in self.returned:
            return None
        producer = self.producer.get(tensor)
        if producer is not None and producer.scope != consumers[0].scope:
            return None
        return consumers[0]

    def activations(self, op: Op) -> list[str]:
        """The operator's float inputs that are computed at run time."""
        return [name for name in op.inputs if name in self.floats]

    def ceiling(self, op: Op | None) -> float | None:
        """The upper bound of a Relu, or of a Clip from zero; None for any other operator."""
        if op is None:
            return None
        if op.kind == "Relu":
            return math.inf
        if op.kind != "Clip":
            return None
        low = self.scalar(op.input(1))
        high = self.scalar(op.input(2)) if op.input(2) else math.inf
        if low == 0 and high is not None and high > 0:
            return high
        return None

    def scalar(self, tensor: str) -> float | None:
        """The value of a constant that holds just one."""
        constant = self.constants.get(tensor)
        return constant.read().item() if constant and constant.size == 1 else None

    def after_activation(self, tensor: str) -> str:
        """The output of the Relu or Clip that a runtime fuses with this tensor's producer, or else the tensor."""
        consumer = self.only_consumer(tensor)
        return consumer.outputs[0] if consumer and self.ceiling(consumer) else tensor
