"""Refuses a small file that would unfold into a huge model."""

from functools import cache

import onnx_ir as ir

MAX_TENSOR_BYTES = 64 << 30
MAX_NODES = 2_000_000


def check_tensor(tensor: ir.TensorProtocol) -> None:
    """Raise ValueError for a negative size, or a shape too large to be meant."""
    if min(tensor.shape.numpy(), default=0) < 0 or tensor.nbytes > MAX_TENSOR_BYTES:
        raise ValueError(f"{tensor.name!r} has the shape {tensor.shape}; the limit is {MAX_TENSOR_BYTES >> 30} GiB")


def check_functions(model: ir.Model) -> None:
    """Raise ValueError if inlining the model's functions would not end, or would give too many nodes."""

    @cache
    def size(operator: ir.OperatorIdentifier) -> int:
        function = model.functions.get(operator)
        return 1 if function is None else sum(size(node.op_identifier()) for node in function.all_nodes())

    try:
        nodes = sum(size(node.op_identifier()) for node in model.graph.all_nodes())
    except RecursionError:
        raise ValueError("its functions call each other without end") from None
    if nodes > MAX_NODES:
        raise ValueError(f"with its functions inlined it has more than the limit of {MAX_NODES} nodes")
