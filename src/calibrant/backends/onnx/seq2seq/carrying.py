"""Carries the joined graph's plan over to the graphs that are stored.

The encoder's entries only lose their prefix. A decoder's steps with a cache have other nodes than its first step, but
the same weights. So an operator's counterparts are the operators of its kind that read the same constants.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import xxhash

from calibrant.backends.onnx.seq2seq.joining import DECODER, ENCODER, is_decoders
from calibrant.core.network.graph import Network, Op
from calibrant.core.network.layers import find_layers
from calibrant.errors import CalibrantError
from calibrant.graph.planning.entries import ActivationPlan, Rescaling, TablePlan
from calibrant.graph.planning.plan import Plan

_ALONE = "Export the model again, or quantize each of its files alone."


def encoder_plan(plan: Plan) -> Plan:
    """The encoder's entries, under the names that its file has."""

    def own(name: str) -> str:
        return name.removeprefix(ENCODER)

    activations = [
        replace(entry, tensor=own(entry.tensor), consumers=entry.consumers and list(map(own, entry.consumers)))
        for entry in plan.activations
        if not is_decoders(entry.tensor)
    ]
    tables = [
        replace(entry, name=own(entry.name), layer=entry.layer and own(entry.layer))
        for entry in plan.tables
        if not is_decoders(entry.name)
    ]
    rescalings = [entry for entry in plan.rescalings if not any(map(is_decoders, entry.tensors))]
    return replace(
        plan,
        layers=[replace(entry, name=own(entry.name)) for entry in plan.layers if not is_decoders(entry.name)],
        activations=activations,
        constants=[replace(entry, op=own(entry.op)) for entry in plan.constants if not is_decoders(entry.op)],
        tables=tables,
        rescalings=[replace(entry, tensors=list(map(own, entry.tensors))) for entry in rescalings],
    )


class Counterparts:
    """What the joined graph's decoder has in common with one of the decoder's files.

    Args:
        joined: The joined network.
        stored: That of the file.
        name: What messages call the file.
    """

    def __init__(self, joined: Network, stored: Network, name: str) -> None:
        self._joined = joined
        self._stored = stored
        self._name = name
        self._layers = {layer.name: layer for layer in find_layers(stored)}
        self._inputs = {layer.name: layer.input for layer in find_layers(joined) if is_decoders(layer.name)}
        self._counterparts: dict[str, list[Op]] = defaultdict(list)
        self._doubtful: set[str] = set()  # several operators are alike, and the file has only some of them
        stored_by_key = _ops_by_key(stored, lambda name: True)
        for key, ops in _ops_by_key(joined, is_decoders).items():
            found = stored_by_key.get(key, [])
            if len(found) % len(ops):
                self._doubtful.update(op.name for op in ops)
            for index, counterpart in enumerate(
                found
            ):  # a merged decoder has them once in each branch, in the same order
                self._counterparts[ops[index % len(ops)].name].append(counterpart)

        matched = {counterpart.name for name in self._inputs for counterpart in self._of(name)}
        if strangers := sorted(self._layers.keys() - matched):
            raise CalibrantError(f"{strangers[0]} in {name} has weights that the decoder's first step lacks. {_ALONE}")

    def plan(self, plan: Plan) -> Plan:
        """The decoder's entries, for each counterpart in the file."""
        rescalings = [entry for entry in plan.rescalings if any(map(is_decoders, entry.tensors))]
        for rescaling in rescalings:
            self._check_consumers(rescaling)
        activations = [entry for entry in plan.activations if is_decoders(entry.tensor)]
        return replace(
            plan,
            layers=[
                replace(entry, name=counterpart.name) for entry in plan.layers for counterpart in self._of(entry.name)
            ],
            activations=[counterpart for entry in activations for counterpart in self._activations(entry)],
            constants=[
                replace(entry, op=counterpart.name) for entry in plan.constants for counterpart in self._of(entry.op)
            ],
            tables=[
                counterpart for entry in plan.tables if is_decoders(entry.name) for counterpart in self._tables(entry)
            ],
            rescalings=[
                replace(entry, tensors=[name.removeprefix(DECODER) for name in entry.tensors]) for entry in rescalings
            ],
        )

    def _of(self, name: str) -> list[Op]:
        if name in self._doubtful:
            raise CalibrantError(f"It is not clear which node of {self._name} does the work of {name}. {_ALONE}")
        return self._counterparts.get(name, [])

    def _activations(self, entry: ActivationPlan) -> Iterator[ActivationPlan]:
        consumers = entry.consumers
        if consumers is None or not self._inputs.keys() >= set(consumers):
            raise CalibrantError(
                f"{entry.tensor} would be quantized for more than linear layers, which cannot be repeated in the steps "
                "with a cache. Give --activations dynamic, or --exclude the decoder's convolutions."
            )
        by_tensor = defaultdict(list)
        for consumer in consumers:
            for counterpart in self._of(consumer):
                by_tensor[self._layers[counterpart.name].input].append(counterpart.name)
        for tensor, names in by_tensor.items():
            yield replace(entry, tensor=tensor, consumers=names)

    def _tables(self, entry: TablePlan) -> Iterator[TablePlan]:
        gathers = [op for op in self._joined.consumers[entry.name] if op.kind == "Gather"]
        head = self._of(entry.layer)[0].name if entry.layer else None
        for name in dict.fromkeys(counterpart.input(0) for gather in gathers for counterpart in self._of(gather.name)):
            yield replace(entry, name=name, layer=head)

    def _check_consumers(self, rescaling: Rescaling) -> None:
        """A gain that is folded into constants must be taken out again by all that read the tensor."""
        for layer, tensor in self._inputs.items():
            if tensor not in rescaling.tensors:
                continue
            expected = sorted(op.kind for op in self._joined.consumers[tensor])
            for counterpart in self._of(layer):
                consumers = self._stored.consumers[self._layers[counterpart.name].input]
                if sorted(op.kind for op in consumers) != expected:
                    raise CalibrantError(
                        f"{self._name} uses the input of {counterpart.name} in another way than the decoder's first "
                        "step, so its channels cannot be rescaled. Give a recipe with `smoothing = false`."
                    )


def _ops_by_key(network: Network, is_wanted: Callable[[str], bool]) -> dict[Hashable, list[Op]]:
    """The operators that read a float constant, by what they compute. A bias goes by its layer, since many are 0."""

    @cache
    def content(name: str) -> Hashable:
        constant = network.constants.get(name)
        if constant is None or not constant.is_float:
            return None
        return constant.shape, xxhash.xxh3_128_digest(np.ascontiguousarray(constant.read()).data)

    def key_of(op: Op) -> Hashable:
        return op.kind, tuple(map(content, op.inputs))

    layer_of_bias = {layer.bias_at.op: layer.op for layer in find_layers(network) if layer.bias_at}
    by_key: dict[Hashable, list[Op]] = defaultdict(list)
    for op in network.ops:
        if is_wanted(op.name) and any(map(content, op.inputs)):
            by_key[key_of(layer_of_bias.get(op, op)), key_of(op)].append(op)
    return by_key
