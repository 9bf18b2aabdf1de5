"""Experimental operators that ONNX has dropped and ONNX Runtime still runs, written in those of opset 13."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from calibrant.backends.onnx.rewriting import Rewriter, Rule

_TO_THE_END = np.iinfo(np.int64).max


def _number(new: Rewriter, name: str, default: float) -> ir.Value:
    return new.constant(new.node.attributes.get_float(name, default))


def _affine(new: Rewriter) -> list[ir.Value]:
    """alpha * x + beta"""
    return [
        new.op(
            "Add", new.op_with_old_name("Mul", new.node.inputs[0], _number(new, "alpha", 1)), _number(new, "beta", 0)
        )
    ]


def _scale(new: Rewriter) -> list[ir.Value]:
    return [new.op_with_old_name("Mul", new.node.inputs[0], _number(new, "scale", 1))]


def _image_scaler(new: Rewriter) -> list[ir.Value]:
    """scale * x + bias, with a bias for each channel"""
    bias = np.reshape(new.node.attributes.get_floats("bias") or [0], (-1, 1, 1))
    return [new.op("Add", *_scale(new), new.constant(bias))]


def _scaled_activation(new: Rewriter) -> list[ir.Value]:
    """alpha * f(beta * x)"""
    kind = "Tanh" if new.node.op_type == "ScaledTanh" else "Softplus"
    activated = new.op_with_old_name(kind, new.op("Mul", new.node.inputs[0], _number(new, "beta", 1)))
    return [new.op("Mul", activated, _number(new, "alpha", 1))]


def _crop(new: Rewriter) -> list[ir.Value]:
    """Cuts off a border. If `scale` gives a height and a width, only the border's left and top count."""
    left, top, right, bottom = new.node.attributes["border"].as_ints()
    if size := new.node.attributes.get_ints("scale"):
        ends = [top + size[0], left + size[1]]
    else:
        ends = [-bottom or _TO_THE_END, -right or _TO_THE_END]
    return [
        new.op_with_old_name(
            "Slice", new.node.inputs[0], new.integers([top, left]), new.integers(ends), new.integers([2, 3])
        )
    ]


def _dynamic_slice(new: Rewriter) -> list[ir.Value]:
    return [new.op_with_old_name("Slice", *new.node.inputs)]


def _mean_variance_normalization(new: Rewriter) -> list[ir.Value]:
    x = new.node.inputs[0]
    axes = [0, 1, 2, 3] if new.node.attributes.get_int("across_channels", 0) else [0, 2, 3]
    if new.node.attributes.get_int("normalize_variance", 1):
        return [new.op_with_old_name("MeanVarianceNormalization", x, axes=axes)]
    return [new.op_with_old_name("Sub", x, new.op("ReduceMean", x, axes=axes))]


RULES: Mapping[str, Rule] = {
    "Affine": _affine,
    "Crop": _crop,
    "DynamicSlice": _dynamic_slice,
    "ImageScaler": _image_scaler,
    "MeanVarianceNormalization": _mean_variance_normalization,
    "ParametricSoftplus": _scaled_activation,
    "Scale": _scale,
    "ScaledTanh": _scaled_activation,
}
