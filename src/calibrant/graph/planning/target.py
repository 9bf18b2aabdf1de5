"""`Target`: what a runtime accepts and fuses. Planning knows runtimes only through these fields."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from calibrant.core.network.graph import Network, Op
from calibrant.core.network.layers import Layer
from calibrant.core.network.operators import MOVERS
from calibrant.core.network.qdq import QdqTensor
from calibrant.core.numerics import Grid, Scheme
from calibrant.core.recipes.settings import Settings
from calibrant.graph.planning.placement import FixedGrid, Placement, Quantizers


class Breach(NamedTuple):
    """A rule of a runtime, and the tensor or node that breaks it."""

    rule: str
    name: str


Check = Callable[[Network, Sequence[QdqTensor]], Iterable[Breach]]


def has_every_kernel(layer: Layer) -> str | None:
    return None


def no_reason(network: Network, op: Op) -> str | None:
    return None


def float_bias(network: Network, layer: Layer, weights: Scheme) -> type[np.integer] | None:
    return None


def any_weights(layer: Layer, scheme: Scheme) -> Scheme:
    return scheme


def any_grid(producer: Op | None, grid: Grid) -> Grid:
    return grid


def nearest_codes(op: Op, settings: Settings, values: np.ndarray, grid: Grid) -> tuple[Grid, np.ndarray]:
    return grid, grid.quantize(values)


@dataclass(frozen=True)
class Preferences:
    """What the method "auto" prefers on a runtime, among the things that the runtime can do."""

    stays_integer: bool = False  # unless a budget asks for it, no layer leaves a model that is integer throughout
    is_rescued: bool = False  # the default plan is run, and widened if it collapses or loses its detections
    enough_sqnr: float = math.inf  # from this estimate on, no layer is widened unless a budget asks for it
    rescales_channels: bool = True
    rescales_by_operators: bool = True  # also where no constant can take the gains, so that a Mul must be added
    headroom: Mapping[str, float] = field(default_factory=dict)  # by number format, a factor on each chosen range
    scales_rows: bool = False  # a scale for each row, found at run time, costs little


@dataclass(frozen=True)
class Target:
    """What a runtime can do. `calibrant.graph.targets` has one file for each."""

    name: str

    # Number formats. The first of each is the default; activations may also be "dynamic" or "none".
    activations: tuple[str, ...]
    weights: tuple[str, ...]

    # Where activation quantizers go, once the layers are placed. `targets.strategies` has several answers.
    place_quantizers: Callable[[Placement, Target], Quantizers]

    backend: str = "onnx"  # the one that writes its models: "onnx" or "litert"

    # Changes to the model that leave its result as it is.
    rewrites: tuple[str, ...] = ()  # by the names that the backend knows them by
    needs_fixed_shapes: bool = False  # free sizes of the inputs are then fixed from the data

    # Schemes.
    paired_weights: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by activations, if only some fit
    converted_activations: tuple[str, ...] = ()  # further formats, which only `place_quantizers` chooses
    adjust_weights: Callable[[Layer, Scheme], Scheme] = any_weights  # the nearest scheme that it runs correctly
    symmetric_activations: tuple[str, ...] = ("int16",)  # the formats that are symmetric by default
    symmetric_only: bool = False
    block_sizes: tuple[int, ...] = (64, 16, 32, 128, 256)  # the first is the default
    per_tensor_weights: frozenset[str] = frozenset()  # operators that take one scale for their whole weight
    min_scales: Mapping[str, float] = field(default_factory=dict)  # by number format

    # Kernels.
    missing_kernel: Callable[[Layer], str | None] = has_every_kernel  # names what has no integer kernel
    why_float: Callable[[Network, Op], str | None] = no_reason  # for operators that are no layers
    rounds_unobserved_weights: bool = False  # a layer that the data never reached still gets integer weights
    saturates: bool = False  # pairs of uint8 x int8 products overflow on x86 without VNNI
    pairs_within_taps: bool = False  # without groups, a convolution pairs channels at one position of its kernel
    quantizes_conv_outputs: bool = False  # an integer convolution must round its output too
    needs_every_range: bool = False  # a tensor gets a quantizer even if it was always zero
    gathers_integers: bool = False  # so that embedding tables can be quantized
    gathers_blocks: bool = False  # also from 4-bit blocks
    stored_only: frozenset[str] = frozenset()  # operators that compute in float, from weights stored as int8

    # Biases. `bias_type` gives the integer type, or None for a float bias.
    bias_type: Callable[[Network, Layer, Scheme], type[np.integer] | None] = float_bias
    largest_bias_code: float | None = None  # weight scales are raised until every bias is within it

    # The grids of operators between layers.
    integer_ops: frozenset[str] = frozenset()  # run on integers, each tensor on a grid of its own
    integer_gates: frozenset[str] = frozenset()  # do so too, with the Mul that they feed, where "auto" finds it better
    keeps_grid: frozenset[str] = MOVERS  # the output takes the input's grid
    passes_grid_back: frozenset[str] = frozenset()  # the inputs take the output's grid
    needs_equal_grids: bool = False  # the kernels of those two sets cannot rescale, so other grids are converted
    fixed_grids: Mapping[tuple[str, str], FixedGrid] = field(default_factory=dict)  # by operator and number format
    adjust_grid: Callable[[Op | None, Grid], Grid] = any_grid  # the last word on the grid of an operator's output
    encode_operand: Callable[[Op, Settings, np.ndarray, Grid], tuple[Grid, np.ndarray]] = nearest_codes

    auto: Preferences = field(default_factory=Preferences)

    # On ONNX Runtime, the model is written in the forms that it fuses, and kernels and latency are observed. For any
    # other runtime they are predicted, and the model is held against this table and `checks`.
    runs_on_onnxruntime: bool = False
    checks: tuple[Check, ...] = ()
    runtime: str = ""  # the backend verifies on the runtime of this name, if it has one and that is installed

    def min_scale(self, scheme: Scheme) -> float:
        return self.min_scales.get(scheme.dtype, 0.0)
