"""Replaces single nodes by several others that compute the same."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import Editor, all_nodes, kind_of


class Rewriter:
    """Builds the replacement of one node. What it adds goes just before that node, and is named after it."""

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self.node = node
        self.opset = editor.model.opset_imports[""]
        self._editor = editor

    def op(self, kind: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """The output of a new node. `kind` starts with the domain if that is not the standard one."""
        return self.op_with_outputs(1, kind, *inputs, **attributes)[0]

    def op_with_outputs(self, count: int, kind: str, *inputs: ir.Value | None, **attributes: Any) -> list[ir.Value]:
        """The outputs of a new node that has `count` of them."""
        domain, _, op_type = kind.rpartition(".")
        stem = f"{self.node.name}_{op_type}"
        outputs = [ir.Value(name=self._editor.fresh(f"{stem}_output")) for _ in range(count)]
        name = self._editor.fresh(stem)
        self.node.prepend(ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=name))
        return outputs

    def op_with_old_name(self, kind: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Like `op`, for the one new node that takes the old one's name, so that a rule for that name finds it."""
        output = self.op(kind, *inputs, **attributes)
        new_node = output.producer()
        assert new_node is not None
        new_node.name = self.node.name
        return output

    def integers(self, values: Any) -> ir.Value:
        """A new constant of int64."""
        return self._editor.integers(f"{self.node.name}_integers", values)

    def constant(self, values: Any, dtype: Any = np.float32) -> ir.Value:
        """A new constant of another type."""
        return self._editor.constant(f"{self.node.name}_constant", np.array(values, dtype))

    def like(self, values: Any, operand: ir.Value | None) -> ir.Value:
        """A new constant of an operand's type, or of float32 if that is unknown."""
        dtype = operand.dtype if operand is not None and operand.dtype else ir.DataType.FLOAT
        return self.constant(values, dtype.numpy())

    def attributes(self, *names: str) -> dict[str, ir.Attr]:
        """The old node's attributes of these names, where it has them."""
        return {name: self.node.attributes[name] for name in names if name in self.node.attributes}


Rule = Callable[[Rewriter], Sequence[ir.Value | None] | None]
"""Gives a value for each output of the node that is used, or None to leave the node as it is."""


def rewrite(model: ir.Model, rules: Mapping[str, Rule], only_if: Callable[[ir.Node], bool] = lambda node: True) -> bool:
    """Apply to each node the rule for its kind, and tell whether any was replaced. Outputs keep their names."""
    nodes = [node for node in all_nodes(model) if kind_of(node) in rules and only_if(node)]
    if not nodes:
        return False
    editor = Editor(model)
    changed = False
    for node in nodes:
        replacements = rules[kind_of(node)](Rewriter(editor, node))
        if replacements is None:
            continue
        for old, new in zip(node.outputs, replacements, strict=False):
            if old.name and new is not None:
                editor.take_over(old, new, "_replaced")
        assert node.graph is not None
        node.graph.remove(node, safe=True)
        changed = True
    editor.finish()
    return changed
