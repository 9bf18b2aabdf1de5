"""Calibrant's own integer linear layers for PyTorch."""

from calibrant.planning.target import Target
from calibrant.targets.strategies.inputs import quantize_inputs

PYTORCH = Target(
    name="pytorch",
    activations=("uint8",),
    weights=("int8",),
    place_quantizers=quantize_inputs,
    saturates=True,
    scales_rows=True,
)
