"""Finds the size of an attention head, where a decoder's cache leaves it open but its graph does not.

A cache is an input of the shape (batch, heads, past, head size). Calibration starts from an empty one.
"""

import onnx_ir as ir

from calibrant.backends.onnx.edit import is_op, kind_of
from calibrant.backends.onnx.normalize import flattened, with_types
from calibrant.backends.onnx.runtime_types import add_runtime_types

_CACHE_RANK = 4
_PAST_AXES = (2, -2)

# For each attention operator, the positions of the past keys and values among its inputs.
_PAST_INPUTS = {
    "Attention": (4, 5),
    "com.microsoft.GroupQueryAttention": (3, 4),
    "com.microsoft.MultiHeadAttention": (6, 7),
}


def head_sizes(model: ir.Model) -> dict[str, int]:
    """The head size of each such input, by its name, where it can be told."""
    if not _open_caches(model):
        return {}
    model = with_types(flattened(model))
    add_runtime_types(model)
    sizes = {}
    for cache in _open_caches(model):
        found = (_head_size(node, index) for node, index in cache.uses() if _reads_as_cache(node, index))
        if size := next(filter(None, found), None):
            sizes[str(cache.name)] = size
    return sizes


def _open_caches(model: ir.Model) -> list[ir.Value]:
    return [
        value
        for value in model.graph.inputs
        if value.shape is not None
        and len(value.shape) == _CACHE_RANK
        and _last_size(value) is None
        and any(_reads_as_cache(node, index) for node, index in value.uses())
    ]


def _reads_as_cache(node: ir.Node, index: int) -> bool:
    if is_op(node, "Concat"):
        return node.attributes.get_int("axis") in _PAST_AXES
    return index in _PAST_INPUTS.get(kind_of(node), ())


def _head_size(node: ir.Node, index: int) -> int | None:
    """From the new keys or values that join the cache."""
    if is_op(node, "Concat"):
        return next(filter(None, map(_last_size, node.inputs)), None)
    attributes = node.attributes
    heads = attributes.get_int("kv_num_heads") or attributes.get_int("num_heads") or 1
    is_key = index == _PAST_INPUTS[kind_of(node)][0]
    new = node.inputs[1 if is_key else 2]
    if new is None:  # the first input then holds the queries, the keys and the values
        new = node.inputs[0]
        heads = attributes.get_int("num_heads", 0) + 2 * heads
    width = _last_size(new)
    if width is None or new is None or new.shape is None:
        return None
    is_cut_into_heads = len(new.shape) >= _CACHE_RANK
    return width if is_cut_into_heads else width // heads


def _last_size(value: ir.Value | None) -> int | None:
    if value is None or not value.shape:
        return None
    size = value.shape[-1]
    return size if isinstance(size, int) and size > 0 else None
