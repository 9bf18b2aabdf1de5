"""NVIDIA TensorRT, with explicit quantization."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from calibrant.core.network.graph import Network
from calibrant.core.network.layers import Layer
from calibrant.core.network.qdq import QdqTensor
from calibrant.core.network.weighted import INTEGER_KERNELS
from calibrant.core.numerics import Scheme
from calibrant.graph.planning.target import Breach, Target
from calibrant.graph.targets.blocks import check_whole_blocks, whole_block_size
from calibrant.graph.targets.strategies.inputs import quantize_inputs

_BLOCK_SIZES = (64, 128)
_INT8 = Scheme("int8", symmetric=True, granularity="channel", narrow=True)


def _adjust_weights(layer: Layer, scheme: Scheme) -> Scheme:
    """It takes int4 only in whole blocks. A layer that cannot have those gets int8, with a scale for each channel."""
    if scheme.granularity != "block":
        return replace(_INT8, granularity=scheme.granularity) if scheme.format.bits < 8 else scheme
    if block_size := whole_block_size(layer, scheme.block_size, _BLOCK_SIZES):
        return replace(scheme, block_size=block_size)
    return _INT8 if scheme.format.bits < 8 else replace(scheme, granularity="channel", axis=0)


def _check_tensors(network: Network, tensors: Sequence[QdqTensor]) -> Iterator[Breach]:
    for found in tensors:
        if not found.is_constant and network.shapes.get(found.tensor) == ():
            yield Breach("quantized activations that are not scalars", found.tensor)
        if found.dtype == "int4" and not found.op.attributes.get("block_size"):
            yield Breach("int4 weights in blocks", found.tensor)


def _check_operators(network: Network, tensors: Sequence[QdqTensor]) -> Iterator[Breach]:
    for op in network.ops:
        if op.kind.rpartition(".")[2] in INTEGER_KERNELS:
            yield Breach("Q/DQ rather than integer operators", op.name)


TENSORRT = Target(
    name="tensorrt",
    activations=("int8", "fp8", "none"),
    weights=("int8", "fp8", "int4"),
    place_quantizers=quantize_inputs,
    symmetric_only=True,
    block_sizes=_BLOCK_SIZES,
    adjust_weights=_adjust_weights,
    per_tensor_weights=frozenset({"ConvTranspose"}),  # NVIDIA's sources disagree on its channel axis
    runtime="tensorrt",
    checks=(check_whole_blocks, _check_tensors, _check_operators),
)
