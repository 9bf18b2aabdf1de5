"""The seven modes."""

from typing import NamedTuple

from calibrant.errors import choose


class OneMode(NamedTuple):
    name: str
    suffix: str  # of the dump's file name
    stage: str  # what is computed, and the folder of its goldens
    mixed: bool = False


MODES = {
    mode.name: mode
    for mode in (
        OneMode("fake_quantization", "fake_quantized.circle.h5", "fake_quantization"),
        OneMode("mixed_fake_quantization", "fake_quantized.mixed.circle.h5", "fake_quantization", mixed=True),
        OneMode("record_minmax", "minmax_recorded.circle.h5", "record_minmax"),
        OneMode("parallel_record_minmax", "parallel_minmax_recorded.circle.h5", "record_minmax"),
        OneMode("quantization", "quantized.circle.h5", "quantization"),
        OneMode("mixed_quantization", "quantized.mixed.circle.h5", "quantization", mixed=True),
        OneMode("weights_only_quantization", "wo_quantized.circle.h5", "wo_quantization"),
    )
}


def as_mode(name: str) -> OneMode:
    return MODES[choose("mode", name, MODES)]
