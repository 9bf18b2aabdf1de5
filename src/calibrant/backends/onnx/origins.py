"""Remembers which stored tensor a folded constant was computed from, so that tied weights stay tied."""

from typing import NamedTuple

import onnx_ir as ir

_KEY = "calibrant.origin"


class Origin(NamedTuple):
    """A stored tensor of the given model."""

    name: str
    transposed: bool = False  # the constant is just the transpose of it


def origin_of(constant: ir.Value) -> Origin | None:
    """What a constant was computed from, or None if the model came with it."""
    return constant.meta.get(_KEY)


def set_origin(constant: ir.Value, origin: Origin) -> None:
    """Record a constant's origin."""
    constant.meta[_KEY] = origin


def note_origin(constant: ir.Value, computed_from: ir.Value, *, transposed: bool = False) -> None:
    """Record that one constant was computed from another, which may have an origin itself."""
    earlier = origin_of(computed_from)
    set_origin(constant, Origin(earlier.name) if earlier else Origin(str(computed_from.name), transposed))
