"""Goes through values that lie in lists, tuples, dicts and dataclasses, as a module's arguments and results do."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

IsLeaf = Callable[[Any], bool]


def _never(value: Any) -> bool:
    return False


def leaves(value: Any, name: str = "", is_leaf: IsLeaf = _never) -> Iterator[tuple[str, Any]]:
    """Each innermost value with its name: "name.key" in a dict or dataclass, and "name_0" in a list or tuple."""
    parts = None if is_leaf(value) else _parts(value)
    if parts is None:
        yield name, value
        return
    for key, part in parts.items():
        yield from leaves(part, _part_name(value, name, key), is_leaf)


def map_leaves(function: Callable[[str, Any], Any], value: Any, name: str = "", is_leaf: IsLeaf = _never) -> Any:
    """The same containers, holding `function(name, leaf)` in place of each of the `leaves`."""
    parts = None if is_leaf(value) else _parts(value)
    if parts is None:
        return function(name, value)
    mapped = {key: map_leaves(function, part, _part_name(value, name, key), is_leaf) for key, part in parts.items()}
    return _rebuilt(value, mapped)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if _is_named_tuple(value):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _part_name(container: Any, name: str, key: Any) -> str:
    if isinstance(container, list | tuple) and not _is_named_tuple(container):
        return f"{name or 'output'}_{key}"
    return f"{name}.{key}" if name else str(key)


def _rebuilt(container: Any, parts: dict[Any, Any]) -> Any:
    if _is_named_tuple(container):
        return type(container)(**parts)
    if isinstance(container, list | tuple):
        return type(container)(list(parts.values()))
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return parts
    rebuilt = copy.copy(container)
    for key, part in parts.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = part
        else:
            object.__setattr__(rebuilt, key, part)  # the dataclass may be frozen
    return rebuilt


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")
