"""`Target`: what a runtime accepts and fuses. A new runtime is one more entry."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from calibrant.errors import choose

# Operators that only move or select values, so that their output can keep the grid of their first input.
MOVERS = frozenset({"Flatten", "Identity", "MaxPool", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"})


@dataclass(frozen=True)
class Target:
    name: str
    # "chains": convolutions on both sides, and what lies between them. "inputs": the inputs of weighted operators.
    # "everywhere": every float tensor.
    placement: Literal["chains", "inputs", "everywhere"]
    activations: tuple[str, ...]  # the first is the default
    weights: tuple[str, ...]
    symmetric_activations: tuple[str, ...] = ("int16", "fp8")
    symmetric_only: bool = False
    block_sizes: tuple[int, ...] = (64, 16, 32, 128, 256)
    per_tensor_weights: frozenset[str] = frozenset()
    integer_bias: bool = False
    saturates: bool = False  # uint8 x int8 products overflow on x86 without VNNI
    integer_ops: frozenset[str] = frozenset()  # run on integers, each tensor on a grid of its own
    keeps_grid: frozenset[str] = MOVERS
    passes_grid_back: frozenset[str] = frozenset()
    fixed_grids: Mapping[tuple[str, str], tuple[float, int]] = field(default_factory=dict)  # (operator, format)
    min_scales: Mapping[str, float] = field(default_factory=dict)
    scales_rows: bool = False  # a scale for each row, found at run time, costs little
    gathers_integers: bool = False  # so that embedding tables can be quantized


ONNXRUNTIME = Target(
    "onnxruntime",
    "chains",
    activations=("uint8", "int8", "uint16", "int16", "dynamic", "none"),
    weights=("int8", "uint8", "int16", "int4"),
    integer_bias=True,
    saturates=True,
    scales_rows=True,
    gathers_integers=True,
    integer_ops=frozenset({"Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu"}),
)

TENSORRT = Target(
    "tensorrt",
    "inputs",
    activations=("int8", "fp8", "none"),
    weights=("int8", "fp8", "int4"),
    symmetric_only=True,
    block_sizes=(64, 128),
    per_tensor_weights=frozenset({"ConvTranspose"}),  # NVIDIA's sources disagree on its channel axis
)

OPENVINO = Target(
    "openvino",
    "inputs",
    activations=("uint8", "int8", "none"),
    weights=("int8", "int4"),
    symmetric_activations=("int8",),
    saturates=True,
    gathers_integers=True,
)

QNN = Target(
    "qnn",
    "everywhere",
    activations=("uint16", "uint8"),
    weights=("int8", "uint8"),
    per_tensor_weights=frozenset({"Gemm", "MatMul"}),
    integer_bias=True,
    keeps_grid=MOVERS | {"Gather"},
    fixed_grids={("Sigmoid", "uint16"): (1 / 65536, 0), ("Tanh", "uint16"): (1 / 32768, 32768)},
    min_scales={"uint8": 1e-4 / 255, "uint16": 1e-4 / 65535},
)

TARGETS = {target.name: target for target in (ONNXRUNTIME, TENSORRT, OPENVINO, QNN)}


def as_target(target: Target | str) -> Target:
    return target if isinstance(target, Target) else TARGETS[choose("target", target, TARGETS)]
