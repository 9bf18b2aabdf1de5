"""Intel OpenVINO's CPU plug-in."""

from collections.abc import Iterator, Sequence

from calibrant.network.graph import Network
from calibrant.network.qdq import QdqTensor
from calibrant.planning.target import Breach, Target
from calibrant.targets.strategies.inputs import quantize_inputs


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
    symmetric_activations=("int8",),
    saturates=True,
    gathers_integers=True,
    runtime="openvino",
    checks=(_check_pairs,),
)
