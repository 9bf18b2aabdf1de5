"""Works round a fault of Qualcomm's HTP in SiLU and Softplus.

With 16 bits, on maps of 9 to 12 rows, the simulator of onnxruntime-qnn 2.7 gives noise, whatever the channels and the
width. With three axes it does not, so the activation goes between two Reshapes.
"""

import onnx_ir as ir

from calibrant.backends.onnx.edit import fixed_shape, is_op
from calibrant.backends.onnx.rewriting import Rewriter, rewrite

_FAULTY_ROWS = range(9, 13)


def flatten_activations(model: ir.Model) -> ir.Model:
    rewrite(model, {"Mul": _silu, "Softplus": _softplus})
    return model


def _silu(new: Rewriter) -> list[ir.Value] | None:
    for x, gate in (new.node.inputs, new.node.inputs[::-1]):
        sigmoid = gate.producer() if gate else None
        if sigmoid and is_op(sigmoid, "Sigmoid") and sigmoid.inputs[0] is x and (shape := _faulty_shape(x)):
            flat = _flat(new, x, shape)
            return [new.op("Reshape", new.op_with_old_name("Mul", flat, new.op("Sigmoid", flat)), new.integers(shape))]
    return None


def _softplus(new: Rewriter) -> list[ir.Value] | None:
    x = new.node.inputs[0]
    shape = _faulty_shape(x)
    return (
        [new.op("Reshape", new.op_with_old_name("Softplus", _flat(new, x, shape)), new.integers(shape))]
        if shape
        else None
    )


def _faulty_shape(x: ir.Value | None) -> list[int] | None:
    """The rows are the third axis after a convolution, and else the second."""
    shape = fixed_shape(x)
    if x is None or x.dtype != ir.DataType.FLOAT or shape is None or len(shape) != 4:
        return None
    return list(shape) if shape[1] in _FAULTY_ROWS or shape[2] in _FAULTY_ROWS else None


def _flat(new: Rewriter, x: ir.Value | None, shape: list[int]) -> ir.Value:
    return new.op("Reshape", x, new.integers([*shape[:2], -1]))
