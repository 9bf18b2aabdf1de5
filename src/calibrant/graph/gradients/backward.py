"""The backward pass over a network's main graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from calibrant.core.network.graph import Network, Op
from calibrant.core.network.operators import CONTROL_FLOW, SHAPE_QUERIES
from calibrant.graph.gradients.rules import RULES
from calibrant.graph.gradients.rules.step import BackwardStep

# Their float output does not depend on the values of their input, or does so only in steps.
_NO_GRADIENT = (*SHAPE_QUERIES, "ConstantOfShape", "EyeLike", "RandomNormalLike", "RandomUniformLike", "Range")
_MASK_MAGNITUDE = 9.9e3
_NO_POWER = 1e-60  # some operators hand on indices as the bits of floats, which are then next to zero


class Gradient(NamedTuple):
    tensor: str
    consumer: Op | None  # the part that comes through this operator; None for the whole
    values: np.ndarray


def backward(
    network: Network, values: Mapping[str, np.ndarray], seeds: Mapping[str, np.ndarray], random: np.random.Generator
) -> Iterator[Gradient]:
    """Every gradient that follows from the `seeds`, from the outputs back. `values` are the activations of one run."""
    pending = dict(seeds)
    captured = _captured_tensors(network)
    for op in reversed(network.ops):
        if op.scope != 0 or not any(name in pending for name in op.outputs):
            continue
        step = BackwardStep(op, network, values, [pending.pop(name, None) for name in op.outputs])
        for name, gradient in zip(op.outputs, step.output_gradients, strict=True):
            if gradient is not None:
                yield Gradient(name, None, gradient)
        for name, gradient in _input_gradients(step, captured.get(op, ()), random):
            yield Gradient(name, op, gradient)
            pending[name] = pending[name] + gradient if name in pending else gradient
    for name, gradient in pending.items():
        yield Gradient(name, None, gradient)


def random_signs(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    return random.integers(0, 2, shape, np.int8) * np.float32(2) - np.float32(1)


def is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _input_gradients(
    step: BackwardStep, captured: tuple[str, ...], random: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    op = step.op
    if op.kind in _NO_GRADIENT:
        return
    rule = RULES.get(op.kind)
    if rule is None:
        for name in (*op.inputs, *captured):
            if is_float(step.values.get(name)):
                yield name, _keeping_relative_error(step, step.values[name], random)
        return
    for index, name in enumerate(op.inputs):
        carries_values = is_float(step.values.get(name)) or op.kind == "DequantizeLinear"
        if not carries_values or name in step.network.constants:
            continue
        with np.errstate(all="ignore"):
            gradient = rule(step, index)
            if gradient is not None:
                yield name, _finite(gradient.astype(np.float32, copy=False))


def _finite(gradient: np.ndarray) -> np.ndarray:
    """A pole, such as that of a square root at zero, says nothing about errors of any real size."""
    return gradient if np.isfinite(gradient.sum()) else np.nan_to_num(gradient, nan=0, posinf=0, neginf=0)


def _keeping_relative_error(step: BackwardStep, values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The guess for an operator without a rule: a relative error in its input is the same in its output."""
    effect = 0.0
    for name, gradient in zip(step.op.outputs, step.output_gradients, strict=True):
        if gradient is not None:
            effect += float(np.sum(np.square(gradient, dtype=np.float64))) * _mean_square(step.values[name])
    power = _mean_square(values)
    size = np.sqrt(effect / (power * values.size)) if power > _NO_POWER else 0.0
    return random_signs(values.shape, random) * np.float32(size)


def _mean_square(values: np.ndarray) -> float:
    real = values[np.abs(values) < _MASK_MAGNITUDE]
    return float(np.mean(np.square(real, dtype=np.float64))) if real.size else 0.0


def _captured_tensors(network: Network) -> dict[Op, tuple[str, ...]]:
    """What the subgraphs of each If, Loop or Scan read. Their operators come just before it."""
    captured = {}
    read_inside: dict[str, None] = {}
    for op in network.ops:
        if op.scope != 0:
            read_inside.update(dict.fromkeys(op.inputs))
        elif op.kind in CONTROL_FLOW:
            captured[op] = tuple(read_inside)
            read_inside = {}
    return captured
