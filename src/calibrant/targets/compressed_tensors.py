"""vLLM and transformers, through the compressed-tensors format."""

from calibrant.planning.target import Target
from calibrant.targets.strategies.inputs import quantize_inputs

COMPRESSED_TENSORS = Target(
    name="compressed-tensors",
    backend="checkpoint",
    activations=("none", "int8", "dynamic"),  # the last two are one: int8, with a scale for each token
    weights=("int4", "int8"),
    place_quantizers=quantize_inputs,
    symmetric_only=True,
    block_sizes=(128, 64, 32),  # those of vLLM's Marlin kernel
    scales_rows=True,
)
