"""Finds nodes again in a runtime's optimized graph, where a fused node's name holds those of the nodes it replaces."""

import re
from collections.abc import Mapping

import onnx_ir as ir

from calibrant.core.network.graph import Network

_MARK = re.compile(r"<<\d+>>")


def marks_of(network: Network) -> dict[str, str]:
    """For each operator's name, a text that is part of no other's."""
    return {op.name: f"<<{index}>>" for index, op in enumerate(network.ops)}


def marked(model: ir.Model, marks: Mapping[str, str]) -> ir.Model:
    """A copy of a flattened model, with each node's mark after its name."""
    copy = model.clone()
    for node in copy.graph.all_nodes():
        node.name = without_marks(str(node.name)) + marks[str(node.name)]
    return copy


def marks_in(name: str) -> list[str]:
    return _MARK.findall(name)


def without_marks(text: str) -> str:
    return _MARK.sub("", text)
