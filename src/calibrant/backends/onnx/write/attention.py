"""Cheaper forms of what PyTorch's exporters write around attention. Beside integer layers, its cost shows."""

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import Editor, all_nodes, is_op, producer_of, scalar_in

_LOWEST = np.finfo(np.float32).min


def streamline_attention(editor: Editor) -> None:
    for node in list(all_nodes(editor.model)):
        if is_op(node, "Where"):
            _drop_nan_guard(editor, node)
        elif is_op(node, "Reshape"):
            _transpose_directly(editor, node)


def _drop_nan_guard(editor: Editor, guard: ir.Node) -> None:
    """`Where(IsNaN(p), 0, p)` after the Softmax is there for rows that a mask of -inf hides altogether."""
    test, softmax = producer_of(guard, 0), producer_of(guard, 2)
    if not (test and softmax and is_op(test, "IsNaN") and is_op(softmax, "Softmax")):
        return
    weights, masking = softmax.outputs[0], producer_of(softmax, 0)
    if test.inputs[0] is not weights or scalar_in(guard.inputs[1]) != 0 or set(weights.consumers()) != {test, guard}:
        return
    if not (masking and is_op(masking, "Add") and is_op(producer_of(masking, 0), "MatMul")):
        return
    mask = producer_of(masking, 1)
    if not (mask and is_op(mask, "Where") and scalar_in(mask.inputs[1]) == 0):
        return
    hidden = scalar_in(mask.inputs[2])
    if hidden is not None and np.isfinite(hidden):
        result = editor.add(guard, "Identity", [weights], f"{guard.name}_unguarded")
    elif hidden == -np.inf and softmax.attributes.get_int("axis", -1) == -1 and _are_private(masking, softmax):
        name, shown = str(mask.outputs[0].name), mask.inputs[0]
        lowest = editor.constant(f"{name}_lowest", _LOWEST)
        masking.replace_input_with(1, editor.add(masking, "Where", [shown, mask.inputs[1], lowest], f"{name}_finite"))
        ones = editor.add(guard, "Cast", [shown], f"{name}_shown", to=ir.DataType.FLOAT)
        result = editor.add(guard, "Mul", [weights, editor.row_maxima(guard, ones, f"{name}_rows")], f"{name}_kept")
    else:
        return
    editor.take_over(guard.outputs[0], result, "_guarded")


def _are_private(masking: ir.Node, softmax: ir.Node) -> bool:
    """Whether nothing else would see the masked scores, or their Softmax, change."""
    scores, weights = masking.outputs[0], softmax.outputs[0]
    return len(scores.uses()) == 1 and not (scores.is_graph_output() or weights.is_graph_output())


def _transpose_directly(editor: Editor, last: ir.Node) -> None:
    """The keys' last two axes are swapped by way of three dimensions, which the runtime cannot fuse."""
    swap = producer_of(last, 0)
    first = producer_of(swap, 0) if swap and is_op(swap, "Transpose") else None
    if not (swap and first and is_op(first, "Reshape") and tuple(swap.attributes.get_ints("perm", ())) == (0, 2, 1)):
        return
    keys, end = first.inputs[0], np.iinfo(np.int64).max
    leading, rows, columns = (-end - 1, -2), (-2, -1), (-1, end)
    if keys is None or keys.shape is None or len(keys.shape) != 4:
        return
    if _sizes(first, keys) == [-1, rows, columns] and _sizes(last, keys) == [leading, columns, rows]:
        swapped = editor.add(last, "Transpose", [keys], f"{last.name}_swapped", perm=[0, 1, 3, 2])
        editor.take_over(last.outputs[0], swapped, "_reshaped")


def _sizes(reshape: ir.Node, of: ir.Value) -> list[object]:
    """The parts of a Reshape's new shape: numbers, and the bounds of slices of the shape of `of`."""
    joined = producer_of(reshape, 1)
    parts: list[object] = []
    for part in joined.inputs if joined and is_op(joined, "Concat") else ():
        cut = part.producer() if part else None
        shape = producer_of(cut, 0) if cut and is_op(cut, "Slice") and len(cut.inputs) == 3 else None
        whole = shape and not shape.attributes.get_int("start", 0) and "end" not in shape.attributes
        if cut and shape and whole and is_op(shape, "Shape") and shape.inputs[0] is of:
            parts.append((scalar_in(cut.inputs[1]), scalar_in(cut.inputs[2])))
        else:
            parts.append(scalar_in(part))
    return parts
