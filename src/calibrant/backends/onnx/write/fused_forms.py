"""Rewrites long attention and RMS normalization into the forms for which ONNX Runtime has one float kernel."""

from typing import NamedTuple

import onnx_ir as ir

from calibrant.backends.onnx.edit import Editor, all_nodes, is_op, is_stored, only_consumer, producer_of, scalar_in

# From here on the scores no longer fit a core's cache, and a kernel that never stores them is a quarter faster.
_LONG_SEQUENCE = 512


class _Heads(NamedTuple):
    rank: int  # of the operands
    heads: int
    width: int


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
    """Softmax(Q K) V without a mask, on (batch, heads, tokens, width), or with the heads within the batch."""
    scoring, mixing = producer_of(softmax, 0), only_consumer(softmax.outputs[0])
    weights = softmax.outputs[0]
    if mixing is not None and is_op(mixing, "Identity"):
        weights, mixing = mixing.outputs[0], only_consumer(mixing.outputs[0])
    if not (scoring and mixing and is_op(scoring, "MatMul") and is_op(mixing, "MatMul")):
        return
    if mixing.inputs[0] is not weights or only_consumer(scoring.outputs[0]) is not softmax:
        return
    queries, keys, values = *scoring.inputs, mixing.inputs[1]
    layout = _long_heads(queries, keys, values)
    if layout is None or softmax.attributes.get_int("axis", -1) not in (-1, layout.rank - 1):
        return

    name = str(mixing.outputs[0].name)

    def transposed(value: ir.Value | None, *order: int) -> ir.Value:
        return editor.add(mixing, "Transpose", [value], f"{name}_transposed", perm=order)

    def reshaped(value: ir.Value, *last_sizes: int) -> ir.Value:
        sizes = editor.integers(f"{name}_sizes", [0, 0, *last_sizes])
        return editor.add(mixing, "Reshape", [value, sizes], f"{name}_reshaped")

    if layout.rank == 3:
        operands = [queries, transposed(keys, 0, 2, 1), values]
    else:  # the kernel wants the heads side by side; the runtime cancels these Transposes against the model's own
        by_token = [transposed(queries, 0, 2, 1, 3), transposed(keys, 0, 3, 1, 2), transposed(values, 0, 2, 1, 3)]
        operands = [reshaped(value, layout.heads * layout.width) for value in by_token]
    settings = {"num_heads": layout.heads, "scale": 1.0}
    mixed = editor.add_runtimes_own(mixing, "MultiHeadAttention", operands, f"{name}_mixed", **settings)
    if layout.rank == 4:
        mixed = transposed(reshaped(mixed, layout.heads, layout.width), 0, 2, 1, 3)
    editor.take_over(mixing.outputs[0], mixed, "_unfused")


def _long_heads(*operands: ir.Value | None) -> _Heads | None:
    """None unless the queries have a fixed and long length, and no operand is stored or shared by broadcasting."""
    if any(value is None or is_stored(value) or value.dtype != ir.DataType.FLOAT for value in operands):
        return None
    queries, keys, values = (
        [size if isinstance(size, int) else 0 for size in value.shape or ()] for value in operands if value is not None
    )
    rank = len(queries)
    if rank not in (3, 4) or not len(keys) == len(values) == rank:
        return None
    if any(1 in axis and set(axis) != {1} for axis in zip(queries[:-2], keys[:-2], values[:-2], strict=True)):
        return None
    heads = 1 if rank == 3 else keys[1]
    fits = queries[-1] == values[-1] > 0 and (rank == 3 or heads == values[1] > 0)
    return _Heads(rank, heads, queries[-1]) if fits and queries[-2] >= _LONG_SEQUENCE else None
