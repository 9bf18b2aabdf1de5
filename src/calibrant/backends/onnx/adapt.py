"""Applies an `Adaptation`. Stored plans hold the names below, so a rewrite that changes needs a new one."""

from collections.abc import Callable

import onnx_ir as ir

from calibrant.backends.onnx.edit import Editor
from calibrant.backends.onnx.normalize import with_types
from calibrant.backends.onnx.passes.affine import fold_affine
from calibrant.backends.onnx.passes.gelu import fuse_gelu
from calibrant.backends.onnx.passes.htp import rewrite_for_htp
from calibrant.backends.onnx.passes.shapes import fix_shapes
from calibrant.backends.onnx.write.attention import streamline_attention
from calibrant.backends.onnx.write.early import quantize_early
from calibrant.errors import CalibrantError
from calibrant.network.adaptation import Adaptation

_OF_THE_FLOAT_MODEL: dict[str, Callable[[ir.Model], ir.Model]] = {"gelu": fuse_gelu, "htp": rewrite_for_htp}
_OF_THE_QUANTIZED_MODEL: dict[str, Callable[[Editor], None]] = {
    "attention": streamline_attention,
    "early quantizers": quantize_early,
}


def adapt_float_model(model: ir.Model, adaptation: Adaptation) -> ir.Model:
    """The step before a prepared model is observed. The given one may be changed."""
    for name in adaptation.rewrites:
        if name not in _OF_THE_FLOAT_MODEL and name not in _OF_THE_QUANTIZED_MODEL:
            raise CalibrantError(f"The plan needs the rewrite {name!r}, which this release lacks. Upgrade Calibrant.")
    if adaptation.input_shapes:
        model = fix_shapes(model, adaptation.input_shapes)
        fold_affine(model)  # a weight that was computed from a size is now stored
    for name in adaptation.rewrites:
        if name in _OF_THE_FLOAT_MODEL:
            model = with_types(_OF_THE_FLOAT_MODEL[name](model))
    return model


def adapt_quantized_model(editor: Editor, adaptation: Adaptation) -> None:
    """The step after the plan is written."""
    for name in adaptation.rewrites:
        if name in _OF_THE_QUANTIZED_MODEL:
            _OF_THE_QUANTIZED_MODEL[name](editor)
