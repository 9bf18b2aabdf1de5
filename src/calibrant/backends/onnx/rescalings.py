"""A model's record of the tensors whose channels were rescaled, so that they can still be compared with float."""

import base64
import json

import ml_dtypes
import numpy as np
import onnx_ir as ir

from calibrant.core.numerics.transforms import ChannelTransform
from calibrant.graph.planning.entries import Rescaling

_KEY = "calibrant.rescalings.v1"


def record_rescalings(model: ir.Model, rescalings: list[Rescaling]) -> None:
    """Note the rescalings in the model's metadata."""
    entries = [[entry.tensors, entry.axis, _encoded(entry.gain), _encoded(entry.shift)] for entry in rescalings]
    if entries:
        model.metadata_props[_KEY] = json.dumps(entries)


def recorded_rescalings(model: ir.Model) -> dict[str, Rescaling]:
    """The rescaling of each tensor that has one. A damaged record counts as none."""
    by_tensor: dict[str, Rescaling] = {}
    try:
        for tensors, axis, gain, shift in json.loads(model.metadata_props.get(_KEY, "[]")):
            transform = ChannelTransform(_decoded(gain), _decoded(shift) if shift else None)
            by_tensor |= dict.fromkeys(tensors, Rescaling(tensors, axis, transform))
    except (ValueError, TypeError, RecursionError):
        return {}
    return by_tensor


def _encoded(values: np.ndarray | None) -> str | None:
    if values is None:
        return None
    return base64.b64encode(values.astype(ml_dtypes.bfloat16).tobytes()).decode()


def _decoded(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), ml_dtypes.bfloat16).astype(np.float32)
