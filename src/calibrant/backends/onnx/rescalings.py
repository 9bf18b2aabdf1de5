"""A model's record of the tensors whose channels were rescaled, so that they can still be compared with float."""

import base64
import json

import ml_dtypes
import numpy as np
import onnx_ir as ir

from calibrant.numerics.transforms import ChannelTransform
from calibrant.planning.entries import Rescaling

_KEY = "calibrant.rescalings.v1"


def record_rescalings(model: ir.Model, rescalings: list[Rescaling]) -> None:
    def text(values: np.ndarray | None) -> str | None:
        return None if values is None else base64.b64encode(values.astype(ml_dtypes.bfloat16).tobytes()).decode()

    if rescalings:
        model.metadata_props[_KEY] = json.dumps([[r.tensors, r.axis, text(r.gain), text(r.shift)] for r in rescalings])


def recorded_rescalings(model: ir.Model) -> dict[str, Rescaling]:
    """By tensor."""

    def values(text: str) -> np.ndarray:
        return np.frombuffer(base64.b64decode(text), ml_dtypes.bfloat16).astype(np.float32)

    try:
        entries = json.loads(model.metadata_props.get(_KEY, "[]"))
        found = [
            Rescaling(names, axis, ChannelTransform(values(gain), values(shift) if shift else None))
            for names, axis, gain, shift in entries
        ]
    except (ValueError, TypeError, RecursionError):
        return {}
    return {tensor: rescaling for rescaling in found for tensor in rescaling.tensors}
