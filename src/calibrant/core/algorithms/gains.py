"""The precision of channel gains."""

import numpy as np


def truncated_to_bfloat16(values: np.ndarray) -> np.ndarray:
    """As float64, but with only the top half of a float32, so that a model can record them exactly in little space."""
    bits = values.astype(np.float32).view(np.uint32)
    return (bits & np.uint32(0xFFFF0000)).view(np.float32).astype(np.float64)
