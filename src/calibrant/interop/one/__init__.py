"""Samsung ONE's seven quantization modes, its tensor dump, and its comparison with goldens."""

from calibrant.interop.one.comparing import (
    compare,
    compare_fake_quantization,
    compare_quantization,
    compare_record_minmax,
)
from calibrant.interop.one.stages import run

__all__ = ["compare", "compare_fake_quantization", "compare_quantization", "compare_record_minmax", "run"]
