"""From a model as it was exported to the one that is observed and quantized. The same for every target."""

from calibrant.backends.onnx.affine import fold_affine
from calibrant.backends.onnx.constants import fold_constants, mark_tied_copies
from calibrant.backends.onnx.describe import describe
from calibrant.backends.onnx.half import widen
from calibrant.backends.onnx.load import LoadedModel
from calibrant.backends.onnx.model import OnnxModel
from calibrant.backends.onnx.normalize import at_opset, flattened, with_types
from calibrant.backends.onnx.session import Providers
from calibrant.errors import CalibrantError

_PER_CHANNEL_OPSET = 13


def prepare(source: LoadedModel, providers: Providers = None) -> OnnxModel:
    fingerprint = source.fingerprint()
    try:
        model = at_opset(flattened(source.model), _PER_CHANNEL_OPSET)
        widen(model)
        model = with_types(model)
        fold_constants(model)
        fold_affine(model)
        mark_tied_copies(model)
    except CalibrantError:
        raise
    except (ValueError, LookupError, RuntimeError) as error:
        raise CalibrantError(
            f"{source.name} is not a valid ONNX model ({error.__cause__ or error}). Check it with onnx.checker."
        ) from error
    return OnnxModel(source, model, describe(model, fingerprint), providers)
