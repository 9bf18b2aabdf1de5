"""`Recipe`: what the user wants, as defaults and ordered rules."""

from __future__ import annotations

import json
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from calibrant.calibrators import CALIBRATORS, Calibrator, as_calibrator
from calibrant.errors import CalibrantError, choose
from calibrant.files import PathLike, check_version, parse_json, read_text, write_text
from calibrant.numerics.scheme import GRANULARITIES

VERSION = 1
MAX_FILE_BYTES = 4 << 20
WEIGHTS = ("int8", "uint8", "int16", "int4", "fp8")
ACTIVATIONS = ("auto", "uint8", "int8", "uint16", "int16", "fp8", "dynamic", "none")
ALGORITHMS = ("clipping", "smoothing", "shifting", "equalization", "row_scaling", "error_feedback", "bias_correction")


@dataclass(frozen=True)
class Settings:
    """For one operator. None leaves the choice to the target."""

    exclude: bool = False
    method: Calibrator | str = "auto"
    weights: str | None = None
    activations: str = "auto"
    granularity: str | None = None
    block_size: int | None = None
    symmetric_weights: bool | None = None
    symmetric_activations: bool | None = None
    reduce_range: bool | None = None
    embeddings: bool = True
    clipping: bool = True
    smoothing: bool = True
    shifting: bool = True
    equalization: bool = True
    row_scaling: bool = True
    error_feedback: bool = True
    bias_correction: bool = True

    def uses(self, algorithm: str) -> bool:
        return self.method == "auto" and getattr(self, algorithm)


@dataclass(frozen=True)
class Rule:
    match: str
    op: str | None
    changes: tuple[tuple[str, Any], ...]
    reason: str = ""

    def matches(self, kind: str, names: Iterable[str]) -> bool:
        if self.op is not None and self.op.lower() != kind.lower():
            return False
        return any(name == self.match or fnmatchcase(name, self.match) for name in [kind, *names])

    def __str__(self) -> str:
        return " and ".join([repr(self.match)] * (self.match != "*" or not self.op) + [f"op {self.op}"] * bool(self.op))


class Recipe:
    """Default settings, and rules that change them for some operators. The last rule that matches decides."""

    def __init__(self, **defaults: Any) -> None:
        self._defaults = Settings(**_checked(defaults))
        self._rules: tuple[Rule, ...] = ()

    def rule(self, match: str = "*", *, op: str | None = None, **settings: Any) -> Recipe:
        """A new recipe with one more rule. `match` is a name or glob for a node, its output, weight or operator."""
        if not isinstance(match, str) or not isinstance(op, str | None):
            raise CalibrantError(f"A rule's match and op are text, not {match!r} and {op!r}. Give one rule for each.")
        return self._with(rules=[Rule(match, op, tuple(sorted(_checked(settings).items())))])

    def exclude(self, *patterns: str) -> Recipe:
        """A new recipe that leaves these operators in float."""
        return self._with(rules=[self.rule(pattern, exclude=True)._rules[-1] for pattern in patterns])

    def save(self, path: PathLike) -> None:
        """Write the recipe as JSON."""
        if Path(path).suffix.lower() == ".toml":
            raise CalibrantError(f"Recipes are written as JSON, so {path} is the wrong name. End it in .json.")
        for changes in (vars(self._defaults), *(dict(rule.changes) for rule in self._rules)):
            if type(changes.get("method", "")) not in (str, *CALIBRATORS.values()):
                raise CalibrantError(
                    f"A file cannot hold your own calibrator {changes['method']!r}. Pass it as method=."
                )
        write_text(path, json.dumps(self._document(), indent=2) + "\n")

    @classmethod
    def load(cls, path: PathLike) -> Recipe:
        """Read a JSON or TOML recipe."""
        text = read_text(path, MAX_FILE_BYTES)
        try:
            document = tomllib.loads(text) if Path(path).suffix.lower() == ".toml" else parse_json(text, "it")
            defaults = _table(document)
            check_version(defaults.pop("version", VERSION), VERSION, "it")
            rules = defaults.pop("rules", [])
            if not isinstance(rules, list):
                raise CalibrantError("'rules' must be a list of rules.")
            recipe = cls()._with(defaults=defaults)
            for rule in map(_table, rules):
                match, op = rule.pop("match", "*"), rule.pop("op", None)
                recipe = recipe.rule(match, op=op, **_checked(rule))
        except (ValueError, RecursionError) as error:
            raise CalibrantError(f"The recipe {path} is not valid: {error}") from error
        return recipe

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and (self._defaults, self._rules) == (other._defaults, other._rules)

    def __repr__(self) -> str:
        return f"Recipe({json.dumps(self._document())})"

    def _with(self, defaults: Mapping[str, Any] | None = None, rules: Iterable[Rule] = ()) -> Recipe:
        changed = Recipe()
        changed._defaults = replace(self._defaults, **_checked(defaults or {}))
        changed._rules = (*self._rules, *rules)
        return changed

    def _resolve(self, kind: str, names: Iterable[str]) -> tuple[Settings, list[Rule]]:
        """The settings for an operator with these names, and every rule that matches it."""
        matching = [rule for rule in self._rules if rule.matches(kind, names)]
        return replace(self._defaults, **dict(matching[-1].changes if matching else ())), matching

    def _document(self) -> dict[str, Any]:
        def plain(changes: Iterable[tuple[str, Any]]) -> dict[str, Any]:
            return {key: _method_document(value) if key == "method" else value for key, value in changes}

        defaults = [(key, value) for key, value in vars(self._defaults).items() if value != getattr(Settings, key)]
        rules = [{"match": r.match, **({"op": r.op} if r.op else {}), **plain(r.changes)} for r in self._rules]
        return {"version": VERSION, **plain(defaults), "rules": rules}


def _method_document(method: Any) -> Any:
    name = next((name for name, kind in CALIBRATORS.items() if type(method) is kind), None)
    return {"name": name, **asdict(method)} if name else str(method)


def _table(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise CalibrantError(f"expected settings by name, but found {type(document).__name__}.")
    return {key.strip().lower().replace("-", "_"): value for key, value in document.items()}


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    checked = {}
    for given, value in settings.items():
        key = choose("setting", given, [field.name for field in fields(Settings)])
        names = {"weights": WEIGHTS, "activations": ACTIVATIONS, "granularity": GRANULARITIES}.get(key)
        if value is None and getattr(Settings, key) is None:
            pass
        elif names:
            value = choose(f"value for {key}:", value, names)
        elif key == "method":
            value = _method(value)
        elif key == "block_size":
            if type(value) is not int or not 2 <= value <= 1 << 20:
                raise CalibrantError(f"block_size must be a whole number of at least 2, not {value!r}.")
        elif not isinstance(value, bool):
            raise CalibrantError(f"{key} must be true or false, not {value!r}.")
        checked[key] = value
    return checked


def _method(method: Any) -> Calibrator | str:
    if isinstance(method, str) and method.strip().lower() == "auto":
        return "auto"
    if not isinstance(method, dict):
        return as_calibrator(method, ("auto",))
    options = _table(method)
    plain: Any = as_calibrator(str(options.pop("name", "")))
    try:
        return replace(plain, **options)
    except TypeError as error:
        raise CalibrantError(f"The method {plain!r} does not take {options}. Check the names and types.") from error
