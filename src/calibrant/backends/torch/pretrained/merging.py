"""Joins a decoder's first and later steps into optimum's merged decoder, which holds their weights once."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

_SWITCH = "use_cache_branch"
_LENGTH_AXIS = 2  # a cache is (batch, heads, length, head size)


def merge_decoders(first_step: ir.Model, later_step: ir.Model) -> ir.Model:
    """A model that runs `later_step` if `use_cache_branch` is true, and else `first_step`. Both are used up."""
    first = first_step.graph
    later = later_step.graph
    # The first step's come last, and so count: only there may `input_ids` hold several tokens.
    inputs = {value.name: _declared_like(value) for value in (*later.inputs, *first.inputs)}
    _free_odd_head_sizes(inputs)
    outputs = [_declared_like(value) for value in first.outputs]
    of_later = {value.name: value for value in later.outputs}
    later.outputs[:] = [of_later.get(value.name) or _placeholder(later, value) for value in first.outputs]

    weights = []
    for prefix, branch in (("first", first), ("later", later)):
        for value in branch.inputs:
            value.replace_all_uses_with(inputs[value.name])
        branch.inputs.clear()
        own = list(branch.initializers.values())
        branch.initializers.clear()
        weights += own
        for node in branch:
            node.name = f"{prefix}/{node.name}"
        for value in (*own, *(value for node in branch for value in node.outputs)):
            value.name = f"{prefix}/{value.name}"

    switch = ir.val(_SWITCH, ir.DataType.BOOL, [1])
    choice = ir.node("If", [switch], {"then_branch": later, "else_branch": first}, outputs=outputs, name="step")
    graph = ir.Graph(
        [*inputs.values(), switch],
        outputs,
        nodes=[choice],
        initializers=weights,
        opset_imports=first.opset_imports | later.opset_imports,
        name="merged",
    )
    merged = ir.Model(graph, ir_version=first_step.ir_version, producer_name=first_step.producer_name)
    passes.DeduplicateHashedInitializersPass()(merged)
    return merged


def _declared_like(value: ir.Value) -> ir.Value:
    """The merged graph's input or output. A cache may have any length there, since each step ignores some of them."""
    name = str(value.name)
    shape: list[int | str | ir.SymbolicDim | None] = list(value.shape or ())
    if ".encoder." in name:
        shape[_LENGTH_AXIS] = "encoder_sequence_length_out"
    elif name.startswith("present."):
        shape[_LENGTH_AXIS] = "past_decoder_sequence_length + decoder_sequence_length"
    return ir.Value(name=name, type=value.type, shape=ir.Shape(shape))


def _free_odd_head_sizes(inputs: Mapping[str | None, ir.Value]) -> None:
    """optimum's first cache has the model's width divided by its heads, which is not flan-t5-small's head size."""
    states = inputs["encoder_hidden_states"].shape
    assert states is not None
    for name, value in inputs.items():
        if str(name).startswith("past_key_values.") and value.shape is not None:
            batch, heads, length, head_size = value.shape
            assert isinstance(heads, int) and isinstance(states[-1], int)
            if head_size != states[-1] // heads:
                value.shape = ir.Shape([batch, heads, length, "head_size"])


def _placeholder(branch: ir.Graph, output: ir.Value) -> ir.Value:
    """An empty tensor for an output that only the first step has. The caller keeps that one, as with optimum."""
    assert output.shape is not None
    _, heads, _, head_size = output.shape
    assert isinstance(heads, int) and isinstance(head_size, int)
    shape = (0, heads, 1, head_size)
    empty = ir.tensor(np.zeros(shape, np.float32))
    value = ir.val(output.name, empty.dtype, shape)
    branch.append(ir.node("Constant", [], {"value": empty}, outputs=[value], name=output.name))
    return value
