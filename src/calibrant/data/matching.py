"""Tells which of an item's arrays is which of the model's inputs, and which holds the labels."""

from collections.abc import Mapping, Sequence
from typing import Any

from calibrant.data.decoder import derived_names
from calibrant.data.item import Item, Lazy, as_lazy
from calibrant.data.label_values import label_key
from calibrant.data.spec import InputSpec
from calibrant.errors import CalibrantError, some_names


def required_names(specs: Sequence[InputSpec]) -> list[str]:
    """The inputs that the data must hold, in the model's order."""
    derived = derived_names(specs)
    return [spec.name for spec in specs if spec.name not in derived and not spec.state]


def inputs_of(item: Item, specs: Sequence[InputSpec]) -> dict[str, Lazy]:
    """The item's arrays by input name, in the model's order."""
    given, _ = _inputs_and_extras(item, specs)
    for name in required_names(specs):
        if name not in given:
            held = some_names(list(given), 12) or "nothing"
            raise CalibrantError(f"{item.origin} lacks the model's input {name!r}; it holds {held}. Add that input.")
    names = [spec.name for spec in specs if spec.name in given]
    return {name: as_lazy(given[name], name, item.origin, copy=not item.is_whole_set) for name in names}


def labels_of(item: Item, specs: Sequence[InputSpec], column: str | None) -> Lazy | None:
    """The array under the key `column`. Without one, the array that looks like labels, if there is one."""
    given, extras = _inputs_and_extras(item, specs)
    if column is not None:
        key = label_key(list(given), column, item.origin)
        return as_lazy(given[key], column, item.origin, copy=not item.is_whole_set)

    inputs = {spec.name for spec in specs}
    key = label_key([key for key in given if key not in inputs], None, item.origin)
    if key is not None:
        extras = [given[key]]
    if len(extras) != 1:
        return None
    try:
        return as_lazy(extras[0], "label", item.origin, copy=not item.is_whole_set)
    except CalibrantError:
        return None  # ragged, and nobody asked for it


def _inputs_and_extras(item: Item, specs: Sequence[InputSpec]) -> tuple[dict[Any, Any], Sequence[Any]]:
    """The arrays that have a name or can be given one, and the unnamed ones beyond the model's inputs."""
    arrays = item.arrays
    if isinstance(arrays, Mapping):
        return _from_mapping(arrays, specs)
    if arrays and isinstance(arrays[0], Mapping):
        given, _ = _from_mapping(arrays[0], specs)
        return given, arrays[1:]
    names = [spec.name for spec in specs]
    if len(arrays) < len(names):
        names = required_names(specs)
    return dict(zip(names, arrays, strict=False)), arrays[len(names) :]


def _from_mapping(arrays: Mapping[Any, Any], specs: Sequence[InputSpec]) -> tuple[dict[Any, Any], Sequence[Any]]:
    nested = {key: value for part in arrays.values() if isinstance(part, Mapping) for key, value in part.items()}
    given = {**nested, **arrays}
    if any(spec.name in given for spec in specs):
        return given, ()
    required = required_names(specs)
    in_order = [f"arr_{index}" for index in range(len(given))]  # as np.savez names its positional arguments
    if set(given) == set(in_order):
        values = [given[key] for key in in_order]
        return dict(zip(required, values, strict=False)), values[len(required) :]
    if len(given) == len(required) == 1:
        return dict(zip(required, given.values(), strict=True)), ()
    return given, ()
