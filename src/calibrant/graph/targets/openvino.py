"""Intel OpenVINO's CPU plug-in. The limits here were found with version 2026.5, on x86 with AVX2."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from calibrant.core.network.graph import Network
from calibrant.core.network.layers import Layer
from calibrant.core.network.qdq import QdqTensor
from calibrant.core.numerics import Scheme
from calibrant.core.recipes.settings import AUTO
from calibrant.graph.planning.placement import Placement, Quantizers
from calibrant.graph.planning.schemes import activation_format
from calibrant.graph.planning.target import Breach, Preferences, Target
from calibrant.graph.targets.blocks import check_whole_blocks, whole_block_size
from calibrant.graph.targets.strategies.fusing import quantize_for_fusion

_BLOCK_SIZES = (64, 16, 32, 128, 256)
_RANK_OF_A_3D_WEIGHT = 5


def _place_quantizers(placement: Placement, target: Target) -> Quantizers:
    """A ConvTranspose runs on integers only with a zero point of 0, so one whose input may be negative reads int8."""
    network = placement.network
    layers = dict(placement.layers)
    for name, placed in placement.layers.items():
        is_signed = network.ceiling(network.producer.get(placed.layer.input)) is None
        is_default = placed.settings.activations == AUTO and activation_format(placed.settings, target) == "uint8"
        if placed.layer.op.kind == "ConvTranspose" and is_signed and is_default:
            layers[name] = replace(placed, settings=replace(placed.settings, activations="int8"))
    return quantize_for_fusion(replace(placement, layers=layers), target)


def _missing_kernel(layer: Layer) -> str | None:
    if layer.op.kind == "ConvTranspose" and layer.op.attributes.get("group", 1) > 1:
        return "a ConvTranspose with groups"
    if layer.is_depthwise and len(layer.weight.shape) == _RANK_OF_A_3D_WEIGHT:
        return "a depthwise Conv in three dimensions"  # its kernel takes no zero point, and is inexact for int8
    return None


def _adjust_weights(layer: Layer, scheme: Scheme) -> Scheme:
    """A layer that cannot have whole blocks gets a scale for each channel."""
    if scheme.granularity != "block":
        return scheme
    if block_size := whole_block_size(layer, scheme.block_size, _BLOCK_SIZES):
        return replace(scheme, block_size=block_size)
    return replace(scheme, granularity="channel", axis=0)


def _check_pairs(network: Network, tensors: Sequence[QdqTensor]) -> Iterator[Breach]:
    """The conditions on which a Q and its DQ become one FakeQuantize."""
    for found in tensors:
        if not found.is_constant and network.only_consumer(found.op.outputs[0]) is None:
            yield Breach("exactly one consumer for each QuantizeLinear", found.tensor)
    for name in network.inputs:
        if name not in network.shapes:
            yield Breach("inputs of known rank", name)


def _check_signed_inputs(network: Network, tensors: Sequence[QdqTensor]) -> Iterator[Breach]:
    """Without VNNI, this one kernel rounds away the last bit of its weights."""
    for found in tensors:
        if found.is_constant or found.dtype != "int8":
            continue
        for dequantize in network.consumers[found.op.outputs[0]]:
            for op in network.consumers[dequantize.outputs[0]]:
                is_3d = len(network.shapes.get(op.input(1), ())) == _RANK_OF_A_3D_WEIGHT
                if op.kind == "Conv" and is_3d and op.attributes.get("group", 1) > 1:
                    yield Breach("uint8 activations for a Conv with groups in three dimensions", op.name)


OPENVINO = Target(
    name="openvino",
    activations=("uint8", "int8", "none"),
    weights=("int8", "int4"),
    place_quantizers=_place_quantizers,
    rewrites=("attention", "early quantizers"),
    symmetric_activations=("int8",),
    block_sizes=_BLOCK_SIZES,
    adjust_weights=_adjust_weights,
    missing_kernel=_missing_kernel,
    saturates=True,
    pairs_within_taps=True,
    gathers_integers=True,
    auto=Preferences(
        # One float layer undoes the fusion and the layout on both of its sides, so only a poor model is worth any.
        enough_sqnr=26.0,
    ),
    runtime="openvino",
    checks=(_check_pairs, _check_signed_inputs, check_whole_blocks),
)
