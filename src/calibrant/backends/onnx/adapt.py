"""Applies an `Adaptation`. Stored plans hold the names of rewrites, so one that changes needs a new name."""

from collections.abc import Callable

import onnx_ir as ir

from calibrant.backends.onnx.normalize import with_types
from calibrant.backends.onnx.passes.affine import fold_affine
from calibrant.backends.onnx.passes.gelu import fuse_gelu
from calibrant.backends.onnx.passes.htp import rewrite_for_htp
from calibrant.backends.onnx.passes.htp_activations import flatten_activations
from calibrant.backends.onnx.passes.shapes import fix_shapes
from calibrant.backends.onnx.write.model import LATE_REWRITES
from calibrant.core.network.adaptation import Adaptation
from calibrant.errors import CalibrantError

_REWRITES: dict[str, Callable[[ir.Model], ir.Model]] = {
    "gelu": fuse_gelu,
    "htp": rewrite_for_htp,
    "htp activations": flatten_activations,
}


def adapt_float_model(model: ir.Model, adaptation: Adaptation) -> ir.Model:
    """The step before a prepared model is observed. The given one may be changed."""
    for name in adaptation.rewrites:
        if name not in _REWRITES and name not in LATE_REWRITES:
            raise CalibrantError(f"The plan needs the rewrite {name!r}, which this release lacks. Upgrade Calibrant.")
    if adaptation.input_shapes:
        model = fix_shapes(model, adaptation.input_shapes)
        fold_affine(model)  # a weight that was computed from a size is now stored
    for name in adaptation.rewrites:
        if name in _REWRITES:
            model = with_types(_REWRITES[name](model))
    return model
