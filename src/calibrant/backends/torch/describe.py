"""Describes a module's linear layers as a `Network`.

What lies between the layers is Python, so each stands alone: it reads an input of the network, and its output is added
to another, its residual. That one is live in the walk wherever the module makes such an addition.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from calibrant.backends.torch.layers import matrix_of, output_axis
from calibrant.core.network.graph import Constant, Network, Op
from calibrant.core.stats import as_float32


def tensor_name(module_name: str, side: str) -> str:
    """What statistics call the "input" or the "output" of a part of a module."""
    return f"{module_name}.{side}" if module_name else side


def layer_name(module_name: str) -> str:
    """A module that is itself a linear layer has no name of its own."""
    return module_name or "self"


def residual_name(layer: str) -> str:
    return f"{layer}.residual"


def describe(layers: Mapping[str, nn.Module], fingerprint: str) -> Network:
    """From the linear layers by their names in the module."""
    ops = []
    constants: dict[str, Constant] = {}
    inputs = []
    outputs = []
    for module_name, layer in layers.items():
        name = layer_name(module_name)
        own_constants = _constants(name, layer)
        constants |= own_constants
        given = tensor_name(module_name, "input")
        output = tensor_name(module_name, "output")
        ops.append(Op(name, "Gemm", (given, *own_constants), (output,), {"transB": 1}))
        ops.append(Op(f"{name} + residual", "Add", (output, residual_name(name)), (f"{name}.sum",)))
        inputs += [given, residual_name(name)]
        outputs.append(f"{name}.sum")
    floats = frozenset(inputs).union(*(op.outputs for op in ops))
    return Network(ops, tuple(inputs), tuple(outputs), frozenset(outputs), floats, {}, constants, fingerprint)


def _constants(name: str, layer: Any) -> dict[str, Constant]:
    shape = tuple(layer.weight.movedim(output_axis(layer), 0).shape)
    constants = {f"{name}.weight": Constant(shape, True, partial(matrix_of, layer))}
    if layer.bias is not None:
        constants[f"{name}.bias"] = Constant(shape[:1], True, partial(as_float32, layer.bias))
    return constants
