"""For runtimes whose integer convolutions write integers: keep those all the way to the next convolution.

Whatever leads to no convolution, such as a transformer's residual stream or post-processing, stays float.
"""

from collections.abc import Collection, Mapping

from calibrant.core.network.graph import Network, Op
from calibrant.core.numerics import Scheme
from calibrant.graph.planning.entries import Mode
from calibrant.graph.planning.placement import Placement, Quantizers
from calibrant.graph.planning.target import Target
from calibrant.graph.targets.strategies.draft import Draft


def quantize_chains(placement: Placement, target: Target) -> Quantizers:
    network = placement.network
    draft = Draft()
    draft.add_layer_inputs(placement, target)
    convolutions = _integer_convolutions(placement, draft)
    links = _links(placement, target, [placement.layers[name].layer.input for name in convolutions])

    for op in network.ops:
        outputs = [network.after_activation(name) for name in op.outputs]
        if any(name in placement.defects or _is_quantized_already(network, name) for name in outputs):
            continue
        if op.name in convolutions:
            draft.add(outputs[0], convolutions[op.name], placement.settings[op.name])
        elif op in links:
            _continue_chain(placement, target, draft, op)
    return draft.finished()


def _integer_convolutions(placement: Placement, draft: Draft) -> Mapping[str, Scheme]:
    """Those with 8-bit weights and input, and the scheme of that input."""
    schemes = {}
    for name, placed in placement.layers.items():
        if placed.layer.op.kind == "Conv" and placed.mode is Mode.STATIC and placed.scheme:
            quantizer = draft.feeding(placed.layer.op, placed.layer.input)
            if quantizer and quantizer.scheme.format.bits == placed.scheme.format.bits == 8:
                schemes[name] = quantizer.scheme
    return schemes


def _links(placement: Placement, target: Target, ends: Collection[str]) -> set[Op]:
    """The operators that can run on integers, and lead through others of their kind to one of these tensors."""
    network = placement.network
    wanted = set(ends)
    links = set()
    for op in reversed(network.ops):
        is_wanted = any(network.after_activation(name) in wanted for name in op.outputs)
        if is_wanted and _carries_integers(placement, target, op):
            links.add(op)
            wanted.update(network.activations(op))
    return links


def _carries_integers(placement: Placement, target: Target, op: Op) -> bool:
    network = placement.network
    if placement.settings[op.name].exclude or op.input(0) not in network.floats:
        return False
    if op.kind in target.integer_gates or (op.kind == "Mul" and target.integer_gates):
        return placement.settings[op.name].is_auto and _is_part_of_a_gate(network, target, op)
    if op.kind in target.integer_ops:
        return len(network.activations(op)) == len(op.inputs)
    if not _keeps_grid(target, op):
        return False
    return network.activations(op) == [op.inputs[0]] and network.floats.issuperset(op.outputs)


def _keeps_grid(target: Target, op: Op) -> bool:
    repeats_values = op.kind == "Pad" and op.attributes.get("mode", "constant") != "constant"
    return op.kind in target.keeps_grid or op.picks_nearest or repeats_values


def _is_part_of_a_gate(network: Network, target: Target, op: Op) -> bool:
    """Whether it is the Sigmoid or the Mul of x * Sigmoid(y), or their like."""
    product = op if op.kind == "Mul" else network.only_consumer(op.outputs[0])
    if product is None or product.kind != "Mul" or len(network.activations(product)) != 2:
        return False
    factors = [network.producer.get(name) for name in product.inputs]
    return any(
        factor and factor.kind in target.integer_gates and network.only_consumer(factor.outputs[0]) is product
        for factor in factors
    )


def _continue_chain(placement: Placement, target: Target, draft: Draft, op: Op) -> None:
    """Quantize the operator's outputs, if all its inputs arrive as integers of one kind."""
    network = placement.network
    inputs = [draft.for_all(name) for name in network.activations(op)]
    first = inputs[0]
    if first is None or any(other is None or other.scheme != first.scheme for other in inputs):
        return
    for output in op.outputs:
        tensor = network.after_activation(output)
        quantizer = draft.add(tensor, first.scheme, placement.settings[op.name])
        if tensor == output and _keeps_grid(target, op):
            draft.change(quantizer, range_from=first.range_from)


def _is_quantized_already(network: Network, tensor: str) -> bool:
    consumer = network.only_consumer(tensor)
    return consumer is not None and consumer.kind == "QuantizeLinear"
