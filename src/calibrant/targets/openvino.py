"""Intel OpenVINO's CPU plug-in."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from calibrant.network.graph import Network
from calibrant.network.layers import Layer
from calibrant.network.qdq import QdqTensor
from calibrant.numerics import Scheme
from calibrant.planning.target import Breach, Target
from calibrant.targets.blocks import check_whole_blocks, whole_block_size
from calibrant.targets.strategies.inputs import quantize_inputs

_BLOCK_SIZES = (64, 16, 32, 128, 256)


def _adjust_weights(layer: Layer, scheme: Scheme) -> Scheme:
    """A layer that cannot have whole blocks gets a scale for each channel."""
    if scheme.granularity != "block":
        return scheme
    if block_size := whole_block_size(layer, scheme.block_size, _BLOCK_SIZES):
        return replace(scheme, block_size=block_size)
    return replace(scheme, granularity="channel")


def _check_pairs(network: Network, tensors: Sequence[QdqTensor]) -> Iterator[Breach]:
    """The conditions on which a Q and its DQ become one FakeQuantize."""
    for found in tensors:
        if not found.is_constant and network.only_consumer(found.op.outputs[0]) is None:
            yield Breach("exactly one consumer for each QuantizeLinear", found.tensor)
    for name in network.inputs:
        if name not in network.shapes:
            yield Breach("inputs of known rank", name)


OPENVINO = Target(
    name="openvino",
    activations=("uint8", "int8", "none"),
    weights=("int8", "int4"),
    place_quantizers=quantize_inputs,
    rewrites=("attention", "early quantizers"),
    symmetric_activations=("int8",),
    block_sizes=_BLOCK_SIZES,
    adjust_weights=_adjust_weights,
    saturates=True,
    pairs_within_taps=True,
    gathers_integers=True,
    runtime="openvino",
    checks=(_check_pairs, check_whole_blocks),
)
