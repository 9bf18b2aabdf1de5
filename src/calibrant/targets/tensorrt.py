"""NVIDIA TensorRT, with explicit quantization."""

from collections.abc import Iterator, Sequence

from calibrant.network.graph import Network
from calibrant.network.qdq import QdqTensor
from calibrant.network.weighted import INTEGER_KERNELS
from calibrant.planning.target import Breach, Target
from calibrant.targets.strategies.inputs import quantize_inputs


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
    block_sizes=(64, 128),
    per_tensor_weights=frozenset({"ConvTranspose"}),  # NVIDIA's sources disagree on its channel axis
    runtime="tensorrt",
    checks=(_check_tensors, _check_operators),
)
