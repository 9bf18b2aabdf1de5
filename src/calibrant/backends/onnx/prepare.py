"""From a model as it was exported to the one that is observed and quantized. The same for every target."""

from dataclasses import replace

import onnx_ir as ir

from calibrant.backends.onnx.describe import describe
from calibrant.backends.onnx.fingerprint import fingerprint, first_fingerprint, with_exporters_names
from calibrant.backends.onnx.load import LoadedModel
from calibrant.backends.onnx.model import OnnxModel
from calibrant.backends.onnx.normalize import at_opset, flattened, with_types
from calibrant.backends.onnx.passes.affine import fold_affine
from calibrant.backends.onnx.passes.constants import WEIGHT_CONSUMERS, fold_constants
from calibrant.backends.onnx.passes.exposing import expose_weights
from calibrant.backends.onnx.passes.half import widen
from calibrant.backends.onnx.passes.hard_swish import fuse_hard_swish
from calibrant.backends.onnx.passes.pads import fold_pads
from calibrant.backends.onnx.passes.tied import mark_tied_copies, merge_equal_weights, merge_transposes
from calibrant.backends.onnx.runtime_types import add_runtime_types
from calibrant.backends.onnx.session import Providers
from calibrant.core.network.operators import RECURRENT
from calibrant.errors import CalibrantError

_PER_CHANNEL_OPSET = 13  # the first whose QuantizeLinear takes a scale for each channel


def prepare(loaded: LoadedModel, providers: Providers = None, stored_fingerprint: str | None = None) -> OnnxModel:
    """Bring a model into the form that is quantized. It computes what it did before.

    Args:
        loaded: The model, which is left as it is.
        providers: The execution providers to run it on.
        stored_fingerprint: That of the statistics, checkpoint or plan which will be used with it. Files of the first
            release name the tensors and nodes of the graph as that release prepared it, so they get that graph.
    """
    identity = fingerprint(loaded.model)
    is_another = stored_fingerprint not in (None, "", identity)
    if is_another and (renamed := with_exporters_names(loaded.model)) is not loaded.model:
        loaded = replace(loaded, model=renamed)
        identity = fingerprint(renamed)
    try:
        model = _in_float32(loaded.model)
        if is_another and stored_fingerprint == first_fingerprint(loaded.model):
            _fold_as_in_first_release(model)
            return OnnxModel(loaded, model, describe(model, str(stored_fingerprint)), providers)
        add_runtime_types(model)
        folded = _folded(model.clone())
    except CalibrantError:
        raise
    except (ValueError, LookupError, RuntimeError) as error:
        raise CalibrantError(
            f"{loaded.name} is not a valid ONNX model ({error.__cause__ or error}). Check it with onnx.checker."
        ) from error
    return OnnxModel(loaded, folded, describe(folded, identity), providers, unfolded=model)


def _in_float32(given: ir.Model) -> ir.Model:
    """A flattened and typed copy, at an opset that can be quantized."""
    model = at_opset(flattened(given), _PER_CHANNEL_OPSET)
    widen(model)
    return with_types(model)


def _folded(model: ir.Model) -> ir.Model:
    merge_equal_weights(model)
    if expose_weights(model):
        model = with_types(model)
        add_runtime_types(model)
    fold_constants(model, (*WEIGHT_CONSUMERS, *RECURRENT, "Pad"))
    fold_pads(model)
    fuse_hard_swish(model)
    fold_affine(model)
    mark_tied_copies(model)
    merge_transposes(model)
    return model


def _fold_as_in_first_release(model: ir.Model) -> None:
    fold_constants(model)
    fold_affine(model)
    mark_tied_copies(model)
