"""llama.cpp, and Ollama and the other programs built on it."""

from calibrant.numerics.gguf_types import GGUF_TYPES
from calibrant.planning.target import Target
from calibrant.targets.strategies.inputs import quantize_inputs

GGUF = Target(
    name="gguf",
    backend="checkpoint",
    activations=("none",),  # llama.cpp rounds them as its kernels need, and the file has no say in that
    weights=tuple(GGUF_TYPES),
    place_quantizers=quantize_inputs,
    block_sizes=(),  # each type has its own
    gathers_integers=True,
)
