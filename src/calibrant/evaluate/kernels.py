"""Accounts for every weight of a model: how it is stored, and which kernel computes with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from calibrant.core.network.graph import Network
from calibrant.core.network.weighted import WeightedNode, table_nodes, weighted_nodes
from calibrant.evaluate.runtime import Runtime


@dataclass(frozen=True)
class NodeKernel:
    """What a runtime runs for one weighted node."""

    name: str
    op: str
    integer: bool
    kernel: str  # the operator that the runtime runs; empty if predicted
    reason: str  # why it is not an integer one
    multiply_adds: int | None = None  # for one batch, where they were counted


@dataclass(frozen=True)
class FloatWeight:
    """A weight that is stored in float."""

    name: str
    node: str
    op: str
    bytes: int
    reason: str


@dataclass(frozen=True)
class WeightAccount:
    """Biases, scales and other vectors are no weights. A share is None if there is nothing to count it on."""

    bytes: int
    integer_bytes_share: float | None
    integer_multiply_adds_share: float | None  # of those with a weight; products of two activations are not counted
    in_float: Sequence[FloatWeight]  # the largest first


@dataclass(frozen=True)
class Audit:
    fusion: str  # "observed" or "predicted"
    kernels: Sequence[NodeKernel]
    weights: WeightAccount
    warnings: Sequence[str] = ()  # what else the runtime showed, such as operators that it hands to the CPU
    runtime: Runtime | None = None  # where the audit tells more than `Runnable.runtime` could, as by building an engine


def account_for_weights(network: Network, kernels: Sequence[NodeKernel], reasons: Mapping[str, str]) -> WeightAccount:
    """`reasons` say why nodes were left in float."""
    reasons = {**reasons, **{kernel.name: kernel.reason for kernel in kernels if kernel.reason}}
    sizes: dict[str, int] = {}
    in_float = []
    for node in (*weighted_nodes(network), *table_nodes(network)):
        for weight in node.weights:
            if weight.name in sizes:
                continue
            sizes[weight.name] = weight.bytes
            if not weight.is_quantized:
                reason = reasons.get(node.op.name) or _why_stored_in_float(node)
                in_float.append(FloatWeight(weight.name, node.op.name, node.kind, weight.bytes, reason))
    total = sum(sizes.values())
    return WeightAccount(
        bytes=total,
        integer_bytes_share=1 - sum(weight.bytes for weight in in_float) / total if total else None,
        integer_multiply_adds_share=_integer_multiply_adds(kernels),
        in_float=sorted(in_float, key=lambda weight: -weight.bytes),
    )


def _why_stored_in_float(node: WeightedNode) -> str:
    if node.weight_quantized:
        return "it is stored in float, and rounded only when the model is loaded or run"
    return f"this constant of {node.kind} was not quantized"


def _integer_multiply_adds(kernels: Sequence[NodeKernel]) -> float | None:
    kinds = {kernel.integer for kernel in kernels}
    if len(kinds) == 1:
        return float(kinds.pop())
    counts = [kernel.multiply_adds for kernel in kernels]
    total = sum(count or 0 for count in counts)
    if None in counts or not total:
        return None
    return sum(kernel.multiply_adds or 0 for kernel in kernels if kernel.integer) / total
