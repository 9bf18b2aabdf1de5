"""For runtimes that move quantizers through the graph themselves: quantize only what the layers read."""

from calibrant.graph.planning.entries import Mode
from calibrant.graph.planning.placement import PlacedLayer, Placement, Quantizers
from calibrant.graph.planning.schemes import activation_scheme
from calibrant.graph.planning.target import Target
from calibrant.graph.targets.strategies.draft import Draft


def quantize_inputs(placement: Placement, target: Target) -> Quantizers:
    return draft_inputs(placement, target).finished()


def draft_inputs(placement: Placement, target: Target) -> Draft:
    """The skip input of a residual Add is quantized too, so that the Add fuses with the convolution before it."""
    network = placement.network
    draft = Draft()
    draft.add_layer_inputs(placement, target)
    for op in network.ops:
        if op.kind != "Add" or len(network.activations(op)) != 2 or placement.settings[op.name].exclude:
            continue
        for main, skip in (op.inputs, op.inputs[::-1]):
            convolution = static_convolution(placement, main)
            if convolution and network.only_consumer(main) and skip not in placement.defects:
                scheme = activation_scheme(convolution.settings, target)
                assert scheme
                draft.add(skip, scheme, convolution.settings, op)
                break
    return draft


def static_convolution(placement: Placement, tensor: str) -> PlacedLayer | None:
    """The integer convolution that makes this tensor."""
    producer = placement.network.producer.get(tensor)
    placed = placement.layers.get(producer.name) if producer and producer.kind == "Conv" else None
    return placed if placed and placed.mode is Mode.STATIC else None
