"""`Binding`: which part of a batch is which argument of `forward`, and the bindings that a batch allows."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from calibrant.data.item import Item
from calibrant.errors import CalibrantError

Parameter = inspect.Parameter
Path = tuple[Any, ...]
"""The keys and positions that lead to a part of a batch. The empty path is the whole batch."""

LABEL_NAMES = ("labels", "label", "target", "targets", "y", "start_positions", "end_positions")

_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Argument:
    """A part of a batch, and the name that `forward` knows it by."""

    name: str
    path: Path
    is_doubtful: bool = False  # the signature does not tell whether the module's owner passes it

    @property
    def is_named_as_label(self) -> bool:
        return self.name in LABEL_NAMES


@dataclass(frozen=True)
class Binding:
    arguments: tuple[Argument, ...]
    positional: tuple[str, ...] = ()  # the parameters that are given by position, in order
    in_one_dict: bool = False  # the arguments are the entries of one dict, which is all that `forward` gets
    lists_are_tensors: bool = True  # lists of numbers become tensors, rather than staying lists

    def without(self, *dropped: Argument) -> Binding:
        return replace(self, arguments=tuple(argument for argument in self.arguments if argument not in dropped))

    def values(self, item: Item) -> dict[str, Any]:
        """The arguments that a batch holds, by name."""
        values = {}
        for argument in self.arguments:
            try:
                values[argument.name] = part_at(item.arrays, argument.path)
            except (LookupError, TypeError) as error:
                raise CalibrantError(
                    f"{item.origin} lacks the input {argument.name!r}, which the first batch has. Add that input."
                ) from error
        return values

    def unused(self, item: Item) -> list[Path]:
        """The parts of a batch that are no argument."""
        used = [argument.path for argument in self.arguments]

        def within(value: Any, path: Path) -> Iterator[Path]:
            if path in used:
                return
            if not any(other[: len(path)] == path for other in used):
                yield path
                return
            for key in value if isinstance(value, Mapping) else range(len(value)):
                yield from within(value[key], (*path, key))

        return list(within(item.arrays, ()))


def part_at(batch: Any, path: Path) -> Any:
    for key in path:
        batch = batch[key]
    return batch


def possible_bindings(parameters: Sequence[Parameter], item: Item) -> list[Binding]:
    """The ways in which the module's owner may call it with this batch, the likeliest first."""
    batch = item.arrays
    if isinstance(batch, Mapping):
        bindings = _of_dict(parameters, batch, ())
    elif batch and isinstance(batch[0], Mapping):
        bindings = _of_dict(parameters, batch[0], (0,))
        if len(batch) > 1 and _position_count(parameters) > 1:
            is_keywords = any(parameter.name in batch[0] for parameter in parameters)
            bindings.insert(len(bindings) if is_keywords else 0, _by_position(parameters, batch))
    else:
        bindings = [_by_position(parameters, batch)]
        if len(batch) > 1 and len(_required(parameters)) <= 1 and parameters and parameters[0].kind in _BY_POSITION:
            name = parameters[0].name
            bindings.append(Binding((Argument(name, ()),), (name,)))

    bindings = [binding for binding in bindings if _fills(binding, parameters)]
    if bindings:
        return bindings
    names = [parameter.name for parameter in _required(parameters) or parameters]
    if isinstance(batch, Mapping):
        raise CalibrantError(
            f"{item.origin} has the keys {list(batch)}, but forward takes {names}. "
            "Rename the keys, or give tuples in the order of its arguments."
        )
    raise CalibrantError(f"{item.origin} holds {len(batch)} values, but forward takes {names}. Give one for each.")


def _by_position(parameters: Sequence[Parameter], batch: Sequence[Any]) -> Binding:
    """`module(*batch)`. What lands in an optional parameter may be a label."""
    arguments = []
    named = [parameter for parameter in parameters if parameter.kind in _BY_POSITION]
    for position in range(min(len(batch), _position_count(parameters))):
        if position < len(named):
            parameter = named[position]
            # A label is not meant for `return_features=False`, though with a batch of one that would run.
            if position > 0 and isinstance(parameter.default, bool | str) and _is_array_of_numbers(batch[position]):
                break
            is_doubtful = position > 0 and parameter.default is not Parameter.empty
            arguments.append(Argument(parameter.name, (position,), is_doubtful))
        else:
            arguments.append(Argument(f"input_{position}", (position,), is_doubtful=position > 0))
    return Binding(tuple(arguments), tuple(argument.name for argument in arguments))


def _is_array_of_numbers(value: Any) -> bool:
    return hasattr(value, "shape") and "bool" not in str(getattr(value, "dtype", ""))


def _of_dict(parameters: Sequence[Parameter], batch: Mapping[str, Any], path: Path) -> list[Binding]:
    """`module(**batch)`, or else `module(batch[the only key])`, or else `module(batch)`."""
    bindings = [_by_keyword(parameters, batch, path)]
    if not _position_count(parameters):
        return bindings
    first = parameters[0].name
    keys = [key for key in batch if key not in LABEL_NAMES]
    if len(keys) == 1:
        bindings.append(Binding((Argument(first, (*path, keys[0])),), (first,)))
    entries = [Argument(key, (*path, key), is_doubtful=len(batch) > 1) for key in batch]
    bindings.append(Binding(tuple(entries), in_one_dict=True))
    return bindings


def _by_keyword(parameters: Sequence[Parameter], batch: Mapping[str, Any], path: Path) -> Binding:
    paths: dict[str, Path] = {}
    for key, value in batch.items():
        if isinstance(value, Mapping):  # such as {"observation": {"camera": ...}}
            paths |= {inner: (*path, key, inner) for inner in value}
    paths |= {key: (*path, key) for key in batch}

    arguments = []
    for parameter in parameters:
        if parameter.name in paths and parameter.kind not in _VARIADIC:
            is_doubtful = parameter.name in LABEL_NAMES and parameter.default is not Parameter.empty
            arguments.append(Argument(parameter.name, paths[parameter.name], is_doubtful))
    if any(parameter.kind == Parameter.VAR_KEYWORD for parameter in parameters):
        taken = {argument.path[len(path)] for argument in arguments}
        arguments += [Argument(key, (*path, key), is_doubtful=True) for key in batch if key not in taken]
    positional = [parameter.name for parameter in parameters if parameter.kind == Parameter.POSITIONAL_ONLY]
    return Binding(tuple(arguments), tuple(positional))


def _fills(binding: Binding, parameters: Sequence[Parameter]) -> bool:
    """Whether every required parameter gets a value."""
    given = [parameters[0].name] if binding.in_one_dict else [argument.name for argument in binding.arguments]
    return bool(binding.arguments) and all(parameter.name in given for parameter in _required(parameters))


def _required(parameters: Sequence[Parameter]) -> list[Parameter]:
    return [each for each in parameters if each.default is Parameter.empty and each.kind not in _VARIADIC]


def _position_count(parameters: Sequence[Parameter]) -> int:
    """How many arguments `forward` takes by position."""
    if any(parameter.kind == Parameter.VAR_POSITIONAL for parameter in parameters):
        return sys.maxsize
    return sum(parameter.kind in _BY_POSITION for parameter in parameters)
