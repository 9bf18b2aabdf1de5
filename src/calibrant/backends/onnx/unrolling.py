"""Lays a graph out as one row of nodes, so that it can also be cut inside the branches of an If."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import onnx_ir as ir

from calibrant.backends.onnx.edit import Editor, is_op, subgraphs


class Condition(NamedTuple):
    """The value that an If's condition has in one of its branches."""

    tensor: str
    value: bool


class Guarded(NamedTuple):
    """A node that runs only for batches that meet its conditions, the outermost first."""

    node: ir.Node
    conditions: tuple[Condition, ...]


def are_met(conditions: Collection[Condition], values: Mapping[str, Any]) -> bool:
    """Whether a batch with these values takes the branch."""
    return all(bool(values[condition.tensor]) == condition.value for condition in conditions)


def nodes_within(node: ir.Node) -> Iterator[ir.Node]:
    """The node itself, and every node of its subgraphs."""
    yield node
    for graph in subgraphs(node):
        yield from graph.all_nodes()


def unrolled(
    editor: Editor, graph: ir.Graph, inside: Collection[str], conditions: tuple[Condition, ...] = ()
) -> Iterator[Guarded]:
    """A graph's nodes. An If that holds one of the nodes named `inside` gives way to those of both its branches."""
    for node in list(graph):
        if not is_op(node, "If") or not any(inner.name in inside for inner in nodes_within(node)):
            yield Guarded(node, conditions)
            continue
        # A copy can be fetched even if the condition is a constant.
        tested = editor.fresh(f"{node.name}^condition")
        yield Guarded(_copy(editor, node.inputs[0], ir.val(tested, ir.DataType.BOOL)), conditions)
        for attribute, value in (("then_branch", True), ("else_branch", False)):
            branch = node.attributes[attribute].as_graph()
            branch_conditions = (*conditions, Condition(tested, value))
            yield from unrolled(editor, branch, inside, branch_conditions)
            for returned, output in zip(branch.outputs, node.outputs, strict=True):
                if output.name:
                    output.shape = None
                    twin = ir.Value(name=output.name, type=output.type)
                    yield Guarded(_copy(editor, returned, twin), branch_conditions)


def _copy(editor: Editor, value: ir.Value | None, output: ir.Value) -> ir.Node:
    return ir.node("Identity", [value], outputs=[output], name=editor.fresh(f"{output.name}^copy"))
