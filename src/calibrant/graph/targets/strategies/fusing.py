"""For runtimes that fuse whatever follows a convolution into it, up to the next quantizer.

Quantizing only what layers read would leave some convolutions writing floats, for a separate pass to round. These
further quantizers let them write bytes.
"""

from calibrant.core.network.channels import self_gate
from calibrant.core.network.graph import Network, Op
from calibrant.graph.planning.placement import Placement, Quantizers
from calibrant.graph.planning.schemes import activation_scheme
from calibrant.graph.planning.target import Target
from calibrant.graph.targets.strategies.draft import Draft
from calibrant.graph.targets.strategies.inputs import draft_inputs, static_convolution

_ACTIVATIONS = ("Clip", "HardSwish", "LeakyRelu", "Relu")
_AVERAGES = ("AveragePool", "GlobalAveragePool", "ReduceMean")


def quantize_for_fusion(placement: Placement, target: Target) -> Quantizers:
    network = placement.network
    draft = draft_inputs(placement, target)
    rounded_later = _rounded_later(network, draft)
    for op in network.ops:
        if placement.settings[op.name].exclude or placement.defects.keys() & op.inputs:
            continue
        if op.kind == "Add" and len(network.activations(op)) == 2:
            _quantize_residual(placement, draft, op)
        elif op.kind in _AVERAGES and op.outputs[0] in rounded_later:
            _quantize_average(placement, target, draft, op)
        elif _selects(op) and op.outputs[0] in rounded_later:
            for tensor in network.activations(op):
                for quantizer in draft.on(tensor)[:1]:
                    draft.add(tensor, quantizer.scheme, quantizer.settings, op)
    return draft.finished()


def _selects(op: Op) -> bool:
    return op.kind in ("Concat", "MaxPool") or op.picks_nearest


def _rounded_later(network: Network, draft: Draft) -> set[str]:
    """The tensors that reach a quantizer, at once or through operators that only select or reshape."""
    tensors = {name for name in network.floats if draft.on(name)}
    for op in reversed(network.ops):
        if (_selects(op) or op.kind in ("Flatten", "Reshape", "Squeeze")) and op.outputs[0] in tensors:
            tensors.update(network.activations(op))
    return tensors


def _quantize_residual(placement: Placement, draft: Draft, add: Op) -> None:
    """An Add after a convolution's activation is fused only if both of its inputs are quantized."""
    for main, skip in (add.inputs, add.inputs[::-1]):
        activated = _before_activation(placement.network, main)
        is_private = placement.network.only_consumer(main) is add
        if activated and is_private and static_convolution(placement, activated) and draft.on(skip):
            given = draft.on(skip)[0]
            draft.add(skip, given.scheme, given.settings, add)
            draft.add(main, given.scheme, given.settings, add)
            return


def _quantize_average(placement: Placement, target: Target, draft: Draft, average: Op) -> None:
    """If it alone reads a convolution's output, which may have passed a residual Add and an activation."""
    network = placement.network
    tensor = average.inputs[0]
    source = _before_activation(network, tensor) or tensor
    add = network.producer.get(source)
    candidates = add.inputs if add and add.kind == "Add" else (source,)
    convolution = next(filter(None, (static_convolution(placement, name) for name in candidates)), None)
    if convolution and network.only_consumer(tensor):
        scheme = activation_scheme(convolution.settings, target)
        assert scheme
        draft.add(tensor, scheme, convolution.settings, average)


def _before_activation(network: Network, tensor: str) -> str | None:
    """The input of the activation function that gives this tensor, if one does."""
    producer = network.producer.get(tensor)
    if producer is None:
        return None
    if producer.kind in _ACTIVATIONS:
        return producer.inputs[0]
    gated = [name for name in producer.inputs if producer.kind == "Mul" and self_gate(network, name)]
    return gated[0] if gated else None
