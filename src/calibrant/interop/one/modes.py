"""The seven modes."""

from typing import NamedTuple

from calibrant.errors import choose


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


def as_mode(name: str) -> Mode:
    return MODES[choose("mode", name, MODES)]
