"""Makes one graph of an encoder and its decoder's first step. Each name in it starts with that of its part."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from calibrant.backends.onnx.describe import describe
from calibrant.backends.onnx.edit import all_nodes, all_values, is_op, remove_unused
from calibrant.backends.onnx.normalize import at_opset
from calibrant.backends.onnx.origins import origin_of, set_origin
from calibrant.backends.onnx.rescalings import record_rescalings, recorded_rescalings
from calibrant.backends.onnx.seq2seq.stored import CACHE_SWITCH, GIVEN_STATES, SCORES, STATES
from calibrant.core.network.graph import Network, Op
from calibrant.data import Feed

ENCODER = "encoder:"  # the encoder's inputs keep their names, which are the data's
DECODER = "decoder:"


def joined(encoder: ir.Model, decoder: ir.Model) -> ir.Model:
    """From two flattened models, which are left as they are. Its only output is the logits."""
    opset = max(encoder.opset_imports[""], decoder.opset_imports[""])
    model = at_opset(encoder.clone(), opset)
    second = at_opset(decoder.clone(), opset)
    _keep_first_step(second.graph)
    _add_prefix(model, ENCODER, but=model.graph.inputs)
    _add_prefix(second, DECODER)

    states = _named(model.graph.outputs, ENCODER + STATES)
    given = _named(second.graph.inputs, DECODER + GIVEN_STATES)
    logits = _named(second.graph.outputs, DECODER + SCORES)
    _move_into(model.graph, second.graph)
    model.graph.inputs.remove(given)
    model.graph.append(_copy_in_place_of(given, states))
    model.graph.outputs[:] = [logits]
    model.graph.sort()
    remove_unused(model)
    model.graph.inputs[:] = [value for value in model.graph.inputs if value.uses() or not is_decoders(str(value.name))]

    model.opset_imports.update({**second.opset_imports, **model.opset_imports})
    model.ir_version = max(model.ir_version, second.ir_version)
    rescalings = [
        replace(rescaling, tensors=[prefix + tensor])
        for prefix, part in ((ENCODER, encoder), (DECODER, decoder))
        for tensor, rescaling in recorded_rescalings(part).items()
    ]
    record_rescalings(model, rescalings)
    return model


def describe_joined(model: ir.Model, fingerprint: str = "") -> Network:
    """The encoder's states count as returned, so that nothing rescales them, and each file still works alone."""
    network = describe(model, fingerprint)
    inputs = tuple(name for name in network.inputs if not is_decoders(name))
    ops = [replace(op, is_stepwise=_runs_for_each_token(op)) for op in network.ops]
    return replace(network, ops=ops, inputs=inputs, returned=network.returned | {ENCODER + STATES})


def joined_feed(encoder_feed: Feed, decoder_feed: Feed) -> Feed:
    return encoder_feed | {DECODER + name: array for name, array in decoder_feed.items() if name != GIVEN_STATES}


def is_decoders(name: str) -> bool:
    return name.startswith(DECODER)


def _runs_for_each_token(op: Op) -> bool:
    """The keys and values of the encoder's states are worked out once, and then come from the cache."""
    return is_decoders(op.name) and DECODER + GIVEN_STATES not in op.inputs


def _keep_first_step(graph: ir.Graph) -> None:
    """Put the branch that runs without a cache in the place of a merged decoder's If."""
    for node in list(graph):
        condition = node.inputs[0] if is_op(node, "If") else None
        if condition is None or condition.name != CACHE_SWITCH:
            continue
        branch = node.attributes["else_branch"].as_graph()
        results = list(branch.outputs)
        inner = list(branch)
        branch.outputs.clear()
        branch.remove(inner)
        copies = [_copy_in_place_of(output, result) for output, result in zip(node.outputs, results, strict=True)]
        graph.insert_before(node, [*inner, *copies])
        for unused in reversed(list(node.attributes["then_branch"].as_graph().all_nodes())):
            unused.resize_inputs(0)  # or the weights would still count as read by it
        graph.remove(node, safe=True)


def _copy_in_place_of(old: ir.Value, source: ir.Value) -> ir.Node:
    """An Identity of `source`, whose output takes over the name and the uses of `old`."""
    new = ir.Value(name=old.name, type=old.type, shape=old.shape)
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    return ir.node("Identity", [source], outputs=[new], name=f"{old.name}^copy")


def _add_prefix(model: ir.Model, prefix: str, but: Collection[ir.Value] = ()) -> None:
    for node in all_nodes(model):
        node.name = f"{prefix}{node.name}"
    for value in [value for graph in model.graphs() for value in all_values(graph)]:
        if value.name and value not in but:
            value.name = prefix + value.name
        if origin := origin_of(value):
            set_origin(value, origin._replace(name=prefix + origin.name))


def _move_into(graph: ir.Graph, other: ir.Graph) -> None:
    inputs = list(other.inputs)
    initializers = list(other.initializers.values())
    nodes = list(other)
    other.inputs.clear()
    other.outputs.clear()
    other.initializers.clear()
    other.remove(nodes)
    graph.inputs.extend(inputs)
    for value in initializers:
        graph.register_initializer(value)
    graph.extend(nodes)


def _named(values: Collection[ir.Value], name: str) -> ir.Value:
    return next(value for value in values if value.name == name)
