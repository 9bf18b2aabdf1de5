"""Checks settings and config files against their annotations, and words pydantic's findings for the user."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from calibrant.errors import CalibrantError, choose

T = TypeVar("T")


def validated(schema: type[T], value: Any) -> T:
    """The value as an instance of `schema`. Raises CalibrantError for the first thing that is wrong with it."""
    try:
        return _adapter(schema).validate_python(value)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        cause = first.get("ctx", {}).get("error")
        if isinstance(cause, CalibrantError):
            raise cause from None
        place = ".".join(map(str, first["loc"]))
        found = "" if first["type"] == "missing" else f", not {first['input']!r:.80}"
        raise CalibrantError(f"{place}: {first['msg']}{found}.".removeprefix(": ")) from None


def one_of(what: str, names: Callable[[], Iterable[str]]) -> BeforeValidator:
    """Accepts one of these names in any letter case, and suggests the closest for anything else."""
    return BeforeValidator(lambda given: choose(what, given, names()))


@cache
def _adapter(schema: type[T]) -> TypeAdapter[T]:
    return TypeAdapter(schema)
