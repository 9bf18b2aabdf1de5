"""`Recipe`: what the user wants, as defaults and ordered rules."""

from __future__ import annotations

import json
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from calibrant.core.calibrators import CALIBRATORS
from calibrant.core.recipes.rules import RECIPE_VERSION, Rule, RuleSet
from calibrant.core.recipes.settings import checked_changes, normalized_keys
from calibrant.errors import CalibrantError
from calibrant.support.files import PathLike, check_version, parse_json, read_text, write_text

MAX_FILE_BYTES = 4 << 20


class Recipe:
    """Default settings, and rules that change them for some operators. The last rule that matches decides.

    A recipe never changes: `rule` and `exclude` give new ones.

    Args:
        **defaults: Any of the settings below.

    Settings:
        exclude: Leave the operator in float.
        method: "auto", a calibrator, or a calibrator's name.
        weights: The weights' number format, such as "int8" or "int4". By default the target's first.
        activations: "auto", a number format, "dynamic" (ranges are found at run time) or "none" (they stay float).
        granularity: Which weights share a scale: "tensor", "channel" or "block".
        block_size: The weights in a block.
        symmetric_weights: Whether weights have a zero point of 0. By default all do but unsigned and 4-bit ones.
        symmetric_activations: The same for activations. By default as the target prefers.
        reduce_range: True for 7-bit weights, False for all 8 bits even where they overflow. By default nearly 8.
        embeddings: Store large embedding tables as int8.
        clipping, smoothing, equalization, row_scaling, error_feedback, bias_correction, mixed_precision: The steps of
            "auto". False switches one off.
        shifting: Accepted, and without effect.
    """

    def __init__(self, **defaults: Any) -> None:
        self.rule_set = RuleSet().with_defaults(checked_changes(defaults))

    def rule(self, match: str = "*", *, op: str | None = None, **settings: Any) -> Recipe:
        """A new recipe with one more rule.

        Args:
            match: A name or glob for a node, its output, its weight or its kind of operator.
            op: Match only operators of this kind, such as "Conv".
            **settings: What differs from the defaults for those operators. See `Recipe`.
        """
        if not isinstance(match, str) or not isinstance(op, str | None):
            raise CalibrantError(f"A rule's match and op are text, not {match!r} and {op!r}. Give one rule for each.")
        rules = (*self.rule_set.rules, Rule(match, op, checked_changes(settings)))
        extended = Recipe()
        extended.rule_set = replace(self.rule_set, rules=rules)
        return extended

    def exclude(self, *patterns: str) -> Recipe:
        """A new recipe that leaves some operators in float.

        Args:
            *patterns: Names or globs, as for the `match` of a rule.
        """
        recipe = self
        for pattern in patterns:
            recipe = recipe.rule(pattern, exclude=True)
        return recipe

    def save(self, path: PathLike) -> None:
        """Write the recipe as JSON.

        Args:
            path: The file to write.
        """
        if Path(path).suffix.lower() == ".toml":
            raise CalibrantError(f"Recipes are written as JSON, so {path} is the wrong name. End it in .json.")
        methods = [self.rule_set.defaults.method]
        methods += [rule.changes["method"] for rule in self.rule_set.rules if "method" in rule.changes]
        for method in methods:
            if type(method) not in (str, *CALIBRATORS.values()):
                raise CalibrantError(f"A file cannot hold your own calibrator {method!r}. Pass it as method=.")
        write_text(path, json.dumps(self.rule_set.to_document(), indent=2) + "\n", MAX_FILE_BYTES)

    @classmethod
    def load(cls, path: PathLike) -> Recipe:
        """Read a recipe.

        Args:
            path: A JSON file, or a TOML file whose name ends in .toml.
        """
        text = read_text(path, MAX_FILE_BYTES)
        try:
            document = tomllib.loads(text) if Path(path).suffix.lower() == ".toml" else parse_json(text, "it")
            return cls._from_document(document)
        except (ValueError, RecursionError) as error:
            raise CalibrantError(f"The recipe {path} is not valid: {error}") from error

    @classmethod
    def _from_document(cls, document: Any) -> Recipe:
        defaults = normalized_keys(document)
        check_version(defaults.pop("version", RECIPE_VERSION), RECIPE_VERSION, "it")
        rules = defaults.pop("rules", [])
        if not isinstance(rules, list):
            raise CalibrantError("'rules' must be a list of rules.")
        recipe = cls(**checked_changes(defaults))
        for rule in map(normalized_keys, rules):
            match = rule.pop("match", "*")
            op = rule.pop("op", None)
            recipe = recipe.rule(match, op=op, **checked_changes(rule))
        return recipe

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self.rule_set == other.rule_set

    def __repr__(self) -> str:
        return f"Recipe({json.dumps(self.rule_set.to_document())})"
