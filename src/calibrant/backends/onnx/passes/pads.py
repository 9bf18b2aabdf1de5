"""Folds a Pad with zeros into the Conv after it. Left between two layers, it would run in float and copy the tensor."""

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.edit import input_at, is_op, is_stored, producer_of, stored
from calibrant.backends.onnx.rewriting import Rewriter, rewrite

_SPATIAL = slice(2, None)  # a Conv's axes after the batch and the channels


def fold_pads(model: ir.Model) -> None:
    """The Pad may also come before a Transpose, as in exports with channels last."""
    rewrite(model, {"Conv": _padded_conv}, only_if=lambda conv: is_op(_before_transpose(conv), "Pad"))


def _before_transpose(conv: ir.Node) -> ir.Node | None:
    producer = producer_of(conv, 0)
    if producer is not None and is_op(producer, "Transpose") and "perm" in producer.attributes:
        return producer_of(producer, 0)
    return producer


def _padded_conv(new: Rewriter) -> list[ir.Value] | None:
    conv = new.node
    pad = _before_transpose(conv)
    transpose = producer_of(conv, 0)
    assert pad is not None and transpose is not None
    amounts = _zero_padding(pad)
    if amounts is None or conv.attributes.get_string("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    unpadded = pad.inputs[0]
    if transpose is not pad:
        order = list(transpose.attributes["perm"].as_ints())
        amounts = amounts[:, order]
        unpadded = new.op("Transpose", unpadded, perm=order)
        _give_transposed_type(unpadded, pad.inputs[0], order)
    if amounts.sum() != amounts[:, _SPATIAL].sum():
        return None
    pads = amounts[:, _SPATIAL].ravel() + conv.attributes.get_ints("pads", 0)
    others = new.attributes("dilations", "group", "kernel_shape", "strides")
    return [new.op_with_old_name("Conv", unpadded, *conv.inputs[1:], pads=pads.tolist(), **others)]


def _zero_padding(pad: ir.Node) -> np.ndarray | None:
    """The zeros before and after each axis, as two rows. None unless that is all the Pad does, and constant."""
    data, amounts, filler, axes = (input_at(pad, index) for index in range(4))
    if not all(value is None or is_stored(value) for value in (amounts, filler, axes)):
        return None
    if pad.attributes.get_string("mode", "constant") != "constant":
        return None
    given = stored(amounts).numpy().reshape(2, -1)
    if (given < 0).any() or (filler is not None and stored(filler).numpy().any()):
        return None
    if axes is None:
        return given
    if data is None or data.shape is None:
        return None
    for_every_axis = np.zeros((2, len(data.shape)), np.int64)
    for_every_axis[:, stored(axes).numpy()] = given
    return for_every_axis


def _give_transposed_type(transposed: ir.Value, operand: ir.Value | None, order: list[int]) -> None:
    assert operand is not None
    transposed.type = operand.type
    if operand.shape is not None:
        transposed.shape = ir.Shape([operand.shape[axis] for axis in order])
