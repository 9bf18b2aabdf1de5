"""A graph's entry points: which subgraphs each of them reaches, and each as a graph of its own."""

from __future__ import annotations

from dataclasses import replace

from calibrant.backends.litert.graph import Graph, SignatureDef


def _key_of(signature: SignatureDef) -> str:
    return as_text(signature.key) or f"subgraph {signature.subgraph}"


def as_text(name: bytes | None) -> str:
    return (name or b"").decode(errors="backslashreplace")


def further_signatures(graph: Graph) -> dict[str, SignatureDef]:
    """Those beside the main subgraph's."""
    return {_key_of(signature): signature for signature in graph.signatures if signature.subgraph != 0}


def first_key(graph: Graph) -> str:
    return next((_key_of(signature) for signature in graph.signatures if signature.subgraph == 0), "subgraph 0")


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
    main = graph.main.operators
    at_each_call = (callee for operator in main if operator.code != "CALL_ONCE" for callee in operator.callees)
    inner = (
        operator for number in reached_from(graph, *at_each_call) for operator in graph.subgraphs[number].operators
    )
    return any(
        operator.code == "ASSIGN_VARIABLE" or any(graph.tensors[name].is_variable for name in operator.inputs if name)
        for operator in (*main, *inner)
    )


def entered_by(graph: Graph, signature: SignatureDef) -> Graph:
    """The graph with this signature's subgraph as its main one, and with no other signature."""
    subgraphs = list(graph.subgraphs)
    is_called = any(signature.subgraph in operator.callees for operator in graph.operators)
    if not is_called:
        subgraphs[signature.subgraph] = graph.main
    subgraphs[0] = graph.subgraphs[signature.subgraph]
    return replace(graph, subgraphs=tuple(subgraphs), signatures=(replace(signature, subgraph=0),))
