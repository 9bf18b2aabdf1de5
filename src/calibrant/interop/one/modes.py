"""The seven modes, and ONE's rules as a target."""

from typing import NamedTuple

from calibrant.errors import choose
from calibrant.planning.targets import Target


class Mode(NamedTuple):
    name: str
    suffix: str  # of the dump's file name
    stage: str  # what is computed, and the folder of its goldens
    mixed: bool = False


MODES = {
    mode.name: mode
    for mode in (
        Mode("fake_quantization", "fake_quantized.circle.h5", "fake_quantization"),
        Mode("mixed_fake_quantization", "fake_quantized.mixed.circle.h5", "fake_quantization", mixed=True),
        Mode("record_minmax", "minmax_recorded.circle.h5", "record_minmax"),
        Mode("parallel_record_minmax", "parallel_minmax_recorded.circle.h5", "record_minmax"),
        Mode("quantization", "quantized.circle.h5", "quantization"),
        Mode("mixed_quantization", "quantized.mixed.circle.h5", "quantization", mixed=True),
        Mode("weights_only_quantization", "wo_quantized.circle.h5", "wo_quantization"),
    )
}

_RESHAPING = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})

ONE = Target(
    "one",
    "everywhere",
    activations=("uint8", "int16", "none"),
    weights=("uint8", "int16", "int8", "int4"),
    keeps_grid=_RESHAPING | {"Gather", "Slice", "Split"},
    passes_grid_back=_RESHAPING | {"Concat"},
    fixed_grids={
        ("Sigmoid", "uint8"): (1 / 256, 0),
        ("Sigmoid", "int16"): (1 / 32768, 0),
        ("Tanh", "uint8"): (2 / 256, 128),
        ("Tanh", "int16"): (1 / 32768, 0),
        ("Softmax", "uint8"): (1 / 255, 0),
        ("Softmax", "int16"): (1 / 32767, 0),
    },
    min_scales={"uint8": 1e-5, "int8": 1e-5, "int4": 1e-5, "int16": 1e-8},
)


def as_mode(name: str) -> Mode:
    return MODES[choose("mode", name, MODES)]
