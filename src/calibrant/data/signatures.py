"""Tells which of a model's signatures an item is meant for."""

from collections.abc import Mapping, Sequence

from calibrant.data.cutting import rows_of
from calibrant.data.item import Item
from calibrant.data.matching import required_names
from calibrant.data.spec import InputSpec
from calibrant.errors import CalibrantError


def by_signature(specs: Sequence[InputSpec]) -> dict[str, list[InputSpec]]:
    """The inputs of each signature. The first, or the only one, has the key ""."""
    signatures: dict[str, list[InputSpec]] = {"": []}
    for spec in specs:
        signatures.setdefault(spec.signature, []).append(spec)
    return signatures


def signatures_for(item: Item, signatures: Mapping[str, Sequence[InputSpec]]) -> list[str]:
    """The signatures whose inputs the item holds, by name and shape. Arrays without names are for the first.

    An item that fits none goes to the first whose names it has, so that reading it there raises a clear error.
    """
    if len(signatures) == 1:
        return [""]
    arrays = item.arrays[0] if item.arrays and not isinstance(item.arrays, Mapping) else item.arrays
    if not isinstance(arrays, Mapping):
        return [""]
    named = [key for key, specs in signatures.items() if arrays.keys() >= set(required_names(specs))]
    return [key for key in named if _fits(item, signatures[key])] or named[:1] or [""]


def _fits(item: Item, specs: Sequence[InputSpec]) -> bool:
    try:
        rows = next(rows_of(item, specs, None), None)
    except CalibrantError:
        return False
    if rows is None:
        return False
    given = [(spec, rows.arrays[spec.name].shape) for spec in specs if spec.name in rows.arrays]
    return all(spec.accepts((spec.fixed(0) or shape[0], *shape[1:]) if shape else ()) for spec, shape in given)
