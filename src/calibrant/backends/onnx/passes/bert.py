"""Brings the weights out of ONNX Runtime's fused BERT operators, as MatMul and Gather. The rest stays fused.

The operators are specified in ONNX Runtime's docs/ContribOperators.md.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import input_at, is_op, kind_of
from calibrant.backends.onnx.rewriting import Rewriter, Rule

_EMBEDDING = "com.microsoft.EmbedLayerNormalization"
_DEFAULT_EPSILON = 1e-12
_OPSET_WITH_SPLIT_COUNT = 18


class _AttentionInputs(NamedTuple):
    hidden: ir.Value | None
    weight: ir.Value | None
    bias: ir.Value | None
    mask: ir.Value | None
    past: ir.Value | None
    score_bias: ir.Value | None


class _EmbeddingInputs(NamedTuple):
    ids: ir.Value | None
    segment_ids: ir.Value | None
    words: ir.Value | None
    positions: ir.Value | None
    segments: ir.Value | None
    gain: ir.Value | None
    shift: ir.Value | None
    mask: ir.Value | None
    position_ids: ir.Value | None


def _attention(new: Rewriter) -> list[ir.Value] | None:
    """Attention is a projection to queries, keys and values, followed by MultiHeadAttention."""
    node = new.node
    given = _AttentionInputs(*(input_at(node, index) for index in range(len(_AttentionInputs._fields))))
    if node.attributes.get_int("do_rotary") or node.attributes.get_int("past_present_share_buffer"):
        return None
    if not _is_common_mask(given.mask, given.hidden):
        return None
    projected = new.op_with_old_name("MatMul", given.hidden, given.weight)
    if given.bias is not None:
        projected = new.op("Add", projected, given.bias)
    inputs = [*_thirds(new, projected), None, given.mask, given.score_bias]
    if given.past is not None:  # the keys and the values, stacked
        inputs += [new.op("Gather", given.past, new.integers(index)) for index in (0, 1)]
    attributes = new.attributes("num_heads", "unidirectional", "mask_filter_value", "scale")
    if len(node.outputs) == 1:
        return [new.op("com.microsoft.MultiHeadAttention", *inputs, **attributes)]
    result, *present = new.op_with_outputs(3, "com.microsoft.MultiHeadAttention", *inputs, **attributes)
    return [result, new.op("Concat", *(new.op("Unsqueeze", part, new.integers([0])) for part in present), axis=0)]


def _thirds(new: Rewriter, projected: ir.Value) -> list[ir.Value]:
    if sizes := new.node.attributes.get_ints("qkv_hidden_sizes"):
        return new.op_with_outputs(3, "Split", projected, new.integers(sizes), axis=-1)
    count = 3 if new.opset >= _OPSET_WITH_SPLIT_COUNT else None
    return new.op_with_outputs(3, "Split", projected, axis=-1, num_outputs=count)


def _is_common_mask(mask: ir.Value | None, hidden: ir.Value | None) -> bool:
    """Whether MultiHeadAttention takes this mask too. A vector must be known to hold one length for each sample."""
    if mask is None or _holds_lengths(mask):
        return True
    if mask.shape is None:
        return False
    if len(mask.shape) != 1:
        return len(mask.shape) in (2, 3)
    if hidden is None or hidden.shape is None or mask.shape.is_unknown_dim(0):
        return False
    return mask.shape[0] == hidden.shape[0]


def _holds_lengths(mask: ir.Value) -> bool:
    producer = mask.producer()
    if producer is None:
        return False
    return kind_of(producer) == _EMBEDDING or is_op(producer, "ReduceSum")


def _embedding(new: Rewriter) -> list[ir.Value]:
    """EmbedLayerNormalization is up to three table lookups, followed by SkipLayerNormalization."""
    given = _EmbeddingInputs(*(input_at(new.node, index) for index in range(len(_EmbeddingInputs._fields))))
    tokens = new.op_with_old_name("Gather", given.words, given.ids)
    if given.segment_ids is not None:
        tokens = new.op("Add", tokens, new.op("Gather", given.segments, given.segment_ids))
    position_ids = given.position_ids
    if position_ids is None:
        length = new.op("Gather", new.op("Shape", given.ids), new.integers(1))
        counted = new.op("Range", new.integers(0), length, new.integers(1))
        position_ids = new.op("Unsqueeze", counted, new.integers([0]))
    positions = new.op("Gather", given.positions, position_ids)
    epsilon = new.node.attributes.get_float("epsilon", _DEFAULT_EPSILON)
    normalized = new.op(
        "com.microsoft.SkipLayerNormalization", tokens, positions, given.gain, given.shift, epsilon=epsilon
    )
    return [normalized, _lengths(new, given), new.op("Add", tokens, positions)]


def _lengths(new: Rewriter, given: _EmbeddingInputs) -> ir.Value:
    """The ones in each row of the mask. Without a mask the runtime gives zeros."""
    if given.mask is None:
        ones = new.op("Mul", given.ids, new.constant(0, np.int32))
    else:
        ones = new.op("Cast", new.op("Equal", given.mask, new.constant(1, np.int32)), to=ir.DataType.INT32)
    return new.op("ReduceSum", ones, new.integers([1]), keepdims=0)


RULES: Mapping[str, Rule] = {"com.microsoft.Attention": _attention, _EMBEDDING: _embedding}
