"""From a model as it was exported to the one that is observed and quantized. The same for every target."""

from dataclasses import dataclass

import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant.graph.affine import fold_affine
from calibrant.graph.constants import fold_constants, mark_tied_copies
from calibrant.graph.describe import describe
from calibrant.graph.half import widen
from calibrant.graph.load import Source
from calibrant.graph.normalize import at_opset, flattened, with_types
from calibrant.planning.network import Network

_PER_CHANNEL_OPSET = 13


@dataclass(frozen=True, eq=False)
class Prepared:
    source: Source
    model: ir.Model
    network: Network


def prepare(source: Source) -> Prepared:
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
    return Prepared(source, model, describe(model, fingerprint))
