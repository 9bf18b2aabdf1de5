"""The entries of a plan: what happens to one layer, tensor, constant or table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from calibrant.core.numerics import Grid
from calibrant.core.numerics.transforms import ChannelTransform


class Mode(StrEnum):
    """How a layer computes."""

    STATIC = "static"  # integer weights, and an input on a fixed grid
    PER_ROW = "per-row"  # the same, after each row of the input is divided by its peak at run time
    DYNAMIC = "dynamic"  # integer weights, and an input whose range is found at run time
    WEIGHTS = "weights"  # integer weights, and a float input
    FLOAT = "float"

    @property
    def has_float_input(self) -> bool:
        return self in (Mode.WEIGHTS, Mode.FLOAT)


@dataclass(frozen=True, eq=False)
class IntegerBias:
    """A bias in the steps of the layer's accumulator: `scale` is the input's scale times the weight's."""

    scale: np.ndarray
    codes: np.ndarray


@dataclass(frozen=True, eq=False)
class LayerPlan:
    """One weighted operator. A float one has no grid or codes."""

    name: str
    kind: str
    mode: Mode
    reason: str
    grid: Grid | None = None
    codes: np.ndarray | None = None  # a matrix of (outputs, inputs), whatever the weight's layout in the model
    bias: np.ndarray | None = None
    integer_bias: IntegerBias | None = None  # where the target wants the bias as integers
    excluded: bool = False  # it is float because it was asked to be
    exact_input: bool = False  # its input must not be rounded, which some kernels for integer weights do


class _Transformed:
    """Shows the parts of an entry's transform under the names that the first release gave them."""

    transform: ChannelTransform | None

    @property
    def gain(self) -> np.ndarray | None:
        return self.transform.gain if self.transform else None

    @property
    def shift(self) -> np.ndarray | None:
        return self.transform.shift if self.transform else None


@dataclass(frozen=True, eq=False)
class ActivationPlan(_Transformed):
    """A quantizer on a tensor, with the operators that must be added around it. Without a grid it only rescales."""

    tensor: str
    grid: Grid | None
    consumers: list[str] | None  # the operators that read the result; None for all, the model's outputs too
    reason: str
    transform: ChannelTransform | None = None  # applied before the quantizer, and shaped to broadcast
    row_floor: float | None = None  # each row is then divided by its peak, or by this if it is more
    row_magnitudes: bool = False  # that peak is the largest magnitude, not the largest value
    restored: bool = False  # the producer applied the transform already, and it is undone after the quantizer

    @property
    def readers(self) -> list[str] | None:
        """`consumers`, under the name that the first release gave it."""
        return self.consumers


@dataclass(frozen=True, eq=False)
class ConstantPlan:
    """Input `index` of an operator gets new values, or a grid and codes."""

    op: str
    index: int
    values: np.ndarray | None = None
    grid: Grid | None = None
    codes: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class TablePlan:
    """An embedding table, gathered as integers and then multiplied by `gain`, which has a value for each column.

    It has a grid and codes of its own, or shares those of the tied `layer`.
    """

    name: str
    grid: Grid | None = None
    codes: np.ndarray | None = None
    layer: str | None = None
    gain: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Rescaling(_Transformed):
    """Tensors that keep their names, but hold transformed values. Their channels lie along `axis`."""

    tensors: list[str]
    axis: int
    transform: ChannelTransform


@dataclass(frozen=True)
class EdgeTypes:
    """The types that a model is to take and give: one for all, or one for each. With none, they stay float32."""

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()

    @classmethod
    def of(cls, inputs: str | Sequence[str] | None, outputs: str | Sequence[str] | None) -> EdgeTypes:
        """From lists, or from texts with commas."""
        return cls(_type_names(inputs), _type_names(outputs))


def _type_names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    names = given.split(",") if isinstance(given, str) else given or ()
    return tuple(name.strip() for name in names)


FLOAT_EDGES = EdgeTypes()
