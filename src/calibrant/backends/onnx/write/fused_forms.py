"""Forms for which ONNX Runtime has one float kernel. Beside integer layers, the float work takes most of the time."""

import onnx_ir as ir

from calibrant.backends.onnx.edit import Editor, all_nodes, is_op, only_consumer, producer_of, scalar_in

# From here on the scores no longer fit a core's cache, and a kernel that never stores them is a quarter faster.
_LONG_SEQUENCE = 512


def write_fused_forms(editor: Editor) -> None:
    for node in list(all_nodes(editor.model)):
        if is_op(node, "Softmax"):
            _fuse_long_attention(editor, node)
        elif is_op(node, "Sqrt"):
            _divide_by_root(node)


def _divide_by_root(root: ir.Node) -> None:
    """The runtime fuses an RMS normalization only if it divides by the root, and PyTorch multiplies by its inverse."""
    inverse = only_consumer(root.outputs[0])
    if inverse is None or not is_op(producer_of(root, 0), "Add"):
        return
    if not (is_op(inverse, "Reciprocal") or (is_op(inverse, "Div") and scalar_in(inverse.inputs[0]) == 1)):
        return
    product = only_consumer(inverse.outputs[0])
    if product is not None and is_op(product, "Mul"):
        normalized = next(value for value in product.inputs if value is not inverse.outputs[0])
        product.op_type = "Div"
        product.replace_input_with(0, normalized)
        product.replace_input_with(1, root.outputs[0])


def _fuse_long_attention(editor: Editor, softmax: ir.Node) -> None:
    """Softmax(Q K) V without a mask. Heads that have no fixed axis of their own go in as samples."""
    scoring, mixing = producer_of(softmax, 0), only_consumer(softmax.outputs[0])
    while mixing is not None and is_op(mixing, "Identity"):
        mixing = only_consumer(mixing.outputs[0])
    if not (scoring and mixing and is_op(scoring, "MatMul") and is_op(mixing, "MatMul")):
        return
    queries, keys, values = *scoring.inputs, mixing.inputs[1]
    if queries is None or keys is None or values is None or only_consumer(scoring.outputs[0]) is not softmax:
        return
    if not _are_long_heads(queries, keys, values) or is_op(values.producer(), "Softmax", "Identity"):
        return
    assert queries.shape and values.shape
    rank = len(queries.shape)
    if softmax.attributes.get_int("axis", -1) not in (-1, rank - 1):
        return

    name = str(mixing.outputs[0].name)
    heads = queries.shape[1] if rank == 4 and isinstance(queries.shape[1], int) else 1
    width = queries.shape[-1]
    assert isinstance(width, int)

    def reshaped(value: ir.Value, *sizes: object) -> ir.Value:
        return editor.add(mixing, "Reshape", [value, editor.integers(f"{name}_sizes", sizes)], f"{name}_reshaped")

    def transposed(value: ir.Value, *order: int) -> ir.Value:
        return editor.add(mixing, "Transpose", [value], f"{name}_transposed", perm=order)

    def side_by_side(value: ir.Value, length: object) -> ir.Value:
        """The heads along the last axis. The runtime cancels this Transpose against the model's own."""
        return reshaped(transposed(value, 0, 2, 1, 3) if heads > 1 else value, -1, length, heads * width)

    keys = transposed(keys, *range(rank - 2), rank - 1, rank - 2)
    length, other_length = queries.shape[-2], values.shape[-2]
    operands = [side_by_side(queries, length), side_by_side(keys, other_length), side_by_side(values, other_length)]
    mixed = editor.add_runtimes_own(mixing, "MultiHeadAttention", operands, f"{name}_mixed", num_heads=heads, scale=1.0)
    if heads > 1:
        mixed = transposed(reshaped(mixed, -1, length, heads, width), 0, 2, 1, 3)
    else:
        shape = editor.add(mixing, "Shape", [queries], f"{name}_shape")
        mixed = editor.add(mixing, "Reshape", [mixed, shape], f"{name}_reshaped")
    editor.take_over(mixing.outputs[0], mixed, "_unfused")


def _are_long_heads(queries: ir.Value, keys: ir.Value, values: ir.Value) -> bool:
    """Whether all have fixed, long lengths and one width, and no head is shared by broadcasting."""
    if not (queries.shape and keys.shape and values.shape and queries.dtype == ir.DataType.FLOAT):
        return False
    if not len(queries.shape) == len(keys.shape) == len(values.shape) > 2:
        return False
    sizes = [*queries.shape[-2:], *values.shape[-2:]]
    length, width, other_length, other_width = (size if isinstance(size, int) else 0 for size in sizes)
    leading = zip(queries.shape[:-2], keys.shape[:-2], values.shape[:-2], strict=True)
    is_broadcast = any(1 in axis and set(axis) != {1} for axis in leading)
    return min(length, other_length) >= _LONG_SEQUENCE and width == other_width > 0 and not is_broadcast
