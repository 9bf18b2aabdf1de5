"""Calibrant's own integer linear layers for PyTorch."""

from calibrant.graph.planning.target import Preferences, Target
from calibrant.graph.targets.strategies.inputs import quantize_inputs

PYTORCH = Target(
    name="pytorch",
    activations=("uint8",),
    weights=("int8",),
    place_quantizers=quantize_inputs,
    saturates=True,
    auto=Preferences(scales_rows=True),
)
