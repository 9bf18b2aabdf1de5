"""A graph's entry points: which subgraphs each of them reaches, and each as a graph of its own."""

from __future__ import annotations

from dataclasses import replace

from calibrant.backends.litert.graph import Graph, Operator, SignatureDef


def _key_of(signature: SignatureDef) -> str:
    return as_text(signature.key) or f"subgraph {signature.subgraph}"


def as_text(name: bytes | None) -> str:
    return (name or b"").decode(errors="backslashreplace")


def further_signatures(graph: Graph) -> dict[str, SignatureDef]:
    """Those beside the main subgraph's."""
    return {_key_of(signature): signature for signature in graph.signatures if signature.subgraph != 0}


def first_key(graph: Graph) -> str:
    return next((_key_of(signature) for signature in graph.signatures if signature.subgraph == 0), "subgraph 0")


def entry_points(graph: Graph) -> dict[str, int]:
    """The subgraph of each signature, by its name."""
    return {first_key(graph): 0} | {key: each.subgraph for key, each in further_signatures(graph).items()}


def reached_from(graph: Graph, *numbers: int) -> set[int]:
    """These subgraphs, and all that they call, directly or through others."""
    reached = set(numbers)
    pending = set(numbers)
    while pending:
        called = {callee for operator in graph.subgraphs[pending.pop()].operators for callee in operator.callees}
        pending |= called - reached
        reached |= called
    return reached


def keeps_state(graph: Graph) -> bool:
    """Whether a call of the main subgraph leaves something behind for the next."""
    return any(
        operator.code == "ASSIGN_VARIABLE" or any(graph.tensors[name].is_variable for name in operator.inputs if name)
        for operator in _run_in_each_call(graph, 0)
    )


def reading_from_others(graph: Graph) -> frozenset[str]:
    """The signatures that read a variable in which another stores what it has made of its inputs."""
    read = {}
    written = {}
    for key, number in entry_points(graph).items():
        operators = _run_in_each_call(graph, number)
        names = {operator.option("sharedName") for operator in operators if operator.code == "VAR_HANDLE"}
        assigned = [graph.tensors[operator.inputs[1]] for operator in operators if operator.code == "ASSIGN_VARIABLE"]
        if graph.subgraphs[number].inputs and any(value.data is None for value in assigned):
            written[key] = names
        if any(operator.code == "READ_VARIABLE" for operator in operators):
            read[key] = names
    return frozenset(key for key in read if any(read[key] & written[other] for other in written.keys() - {key}))


def _run_in_each_call(graph: Graph, number: int) -> list[Operator]:
    own = graph.subgraphs[number].operators
    called = (callee for operator in own if operator.code != "CALL_ONCE" for callee in operator.callees)
    return [
        *own,
        *(operator for callee in reached_from(graph, *called) for operator in graph.subgraphs[callee].operators),
    ]


def entered_by(graph: Graph, signature: SignatureDef) -> Graph:
    """The graph with this signature's subgraph as its main one, and with no other signature."""
    subgraphs = list(graph.subgraphs)
    is_called = any(signature.subgraph in operator.callees for operator in graph.operators)
    if not is_called:
        subgraphs[signature.subgraph] = graph.main
    subgraphs[0] = graph.subgraphs[signature.subgraph]
    return replace(graph, subgraphs=tuple(subgraphs), signatures=(replace(signature, subgraph=0),))
