"""Finds the inputs that hold a model's state, and for each the output that gives its value for the next call."""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from calibrant.core.network.graph import Network
from calibrant.core.network.operators import MOVERS, RECURRENT
from calibrant.data.decoder import derived_names
from calibrant.data.spec import InputSpec, State

_STATE_WORDS = re.compile(r"state|hidden|cell|cache|mem|buffer|context|rnn|lstm|gru|^[hcr]( \d+)?$")
# They say which side of a call a name is on, as in state and stateN, h_in and h_out, or r1i and r1o.
_SIDES = {"in", "input", "inp", "i", "init", "initial", "old", "prev", "previous", "serving", "default"}
_SIDES |= {"out", "output", "o", "n", "new", "next", "updated", "final"}
_INITIAL_STATES = slice(5, 7)  # among the inputs of a recurrent operator


def with_states(
    inputs: Sequence[InputSpec], outputs: Sequence[InputSpec], network: Callable[[], Network]
) -> list[InputSpec]:
    """The inputs, with those marked that an output of their shape can feed. The network is described only then."""
    if len(inputs) < 2 or derived_names(inputs):
        return list(inputs)
    pairs = [(given, output) for given in inputs for output in outputs if _can_feed(output, given)]
    if not pairs or (len(outputs) < 2 and not any(_are_named_as_a_state(*pair) for pair in pairs)):
        return list(inputs)

    states = _paired(pairs, network())
    if len(states) == len(inputs):  # one of them is the data
        del states[min(inputs, key=lambda spec: states[spec.name].is_certain).name]
    if len(states) == len(outputs):
        states = {name: state for name, state in states.items() if state.is_certain}
    return [replace(spec, state=states.get(spec.name)) for spec in inputs]


def _paired(pairs: Sequence[tuple[InputSpec, InputSpec]], network: Network) -> dict[str, State]:
    """Names decide first, then the shortest way through the graph, and then the order."""
    distances = {given.name: _distances_from(network, given.name) for given, _ in pairs}
    has_subgraphs = any(op.scope for op in network.ops)  # the way through those cannot be followed

    def distance(given: InputSpec, output: InputSpec) -> float:
        return distances[given.name].get(output.name, math.inf)

    states: dict[str, State] = {}
    for given, output in sorted(pairs, key=lambda pair: (not _are_named_alike(*pair), distance(*pair))):
        is_free = given.name not in states and all(state.output != output.name for state in states.values())
        depends = has_subgraphs or distance(given, output) < math.inf
        if is_free and (depends or _are_named_alike(given, output)):
            is_certain = _are_named_as_a_state(given, output) or _starts_a_recurrence(network, given.name)
            states[given.name] = State(output.name, is_certain)
    return states


def _can_feed(output: InputSpec, given: InputSpec) -> bool:
    if output.dtype != given.dtype or given.shape is None or output.name == given.name:
        return False
    if output.shape is None:
        return _are_named_alike(given, output)
    axes = range(len(given.shape))
    agree = all(None in (sizes := (given.fixed(axis), output.fixed(axis))) or len(set(sizes)) == 1 for axis in axes)
    return (
        len(given.shape) == len(output.shape) and agree and (given.dtype.kind == "f" or _are_named_alike(given, output))
    )


def _stem(name: str) -> str:
    spaced = re.sub(r"([a-z])([A-Z])", r"\1 \2", re.sub(r":\d+$", "", name)).lower()
    words = re.findall(r"[a-z]+|\d+", re.sub(r"^([hc])[n0]$", r"\1", spaced))
    return " ".join(word for word in words if word not in _SIDES)


def _are_named_alike(given: InputSpec, output: InputSpec) -> bool:
    stem = _stem(given.name)
    return re.search("[a-z]", stem) is not None and _stem(output.name) in (stem, stem.removesuffix(" 0"))


def _are_named_as_a_state(given: InputSpec, output: InputSpec) -> bool:
    return _are_named_alike(given, output) and _STATE_WORDS.search(_stem(given.name)) is not None


def _distances_from(network: Network, tensor: str, through: frozenset[str] | None = None) -> dict[str, int]:
    """How many operators lie on the way to each tensor that depends on this one. `through` limits their kinds."""
    distances = {tensor: 0}
    pending = deque([tensor])
    while pending:
        name = pending.popleft()
        for op in network.consumers[name]:
            if through is None or op.kind in through:
                # A recurrent operator hands on each of its states in the place where it takes it.
                slots = zip(op.inputs[_INITIAL_STATES], op.outputs[1:], strict=False) if op.kind in RECURRENT else ()
                own = {result for given, result in slots if given == name}
                for result in op.outputs:
                    if result not in distances:
                        distances[result] = distances[name] + (result not in own)
                        pending.append(result)
    return distances


def _starts_a_recurrence(network: Network, tensor: str) -> bool:
    moved = _distances_from(network, tensor, MOVERS | {"Gather"})
    return any(op.kind in RECURRENT and not moved.keys().isdisjoint(op.inputs[_INITIAL_STATES]) for op in network.ops)
