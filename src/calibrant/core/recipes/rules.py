"""`RuleSet`: a recipe as planning reads it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

from calibrant.core.network.graph import Network, Op
from calibrant.core.network.operators import WEIGHTED
from calibrant.core.recipes.settings import Settings, method_document

RECIPE_VERSION = 1


@dataclass(frozen=True)
class Rule:
    """Changes the default settings for the operators of kind `op` that have a name like `match`."""

    match: str
    op: str | None
    changes: Mapping[str, Any]

    def matches(self, kind: str, names: Iterable[str]) -> bool:
        if self.op is not None and self.op.lower() != kind.lower():
            return False
        return any(name == self.match or fnmatchcase(name, self.match) for name in [kind, *names])

    def __str__(self) -> str:
        if not self.op:
            return repr(self.match)
        if self.match == "*":
            return f"op {self.op}"
        return f"{self.match!r} and op {self.op}"


def aliases_of(network: Network, op: Op) -> list[str]:
    """The names that a rule can call an operator by."""
    names = [op.name, *op.outputs]
    module, _, node = op.name.rpartition("/")
    if node.startswith("node_"):  # exported from PyTorch, as "encoder.dense/node_linear"
        names += [node, *accumulate(module.split("."), lambda outer, inner: f"{outer}.{inner}")]
    if op.kind in (*WEIGHTED, "Gather"):
        for name in op.inputs[:2]:
            if name in network.constants:
                names += [name, network.constants[name].derived_from]
    return [name for name in names if name]


@dataclass(frozen=True)
class Override:
    """Changes that Calibrant makes to one operator, on top of what the rules say."""

    changes: Mapping[str, Any]
    reason: str


@dataclass(frozen=True)
class RuleSet:
    """Default settings, and rules in order. Of the rules that match an operator, only the last applies."""

    defaults: Settings = field(default_factory=Settings)
    rules: tuple[Rule, ...] = ()

    def matching(self, kind: str, names: Sequence[str]) -> list[Rule]:
        return [rule for rule in self.rules if rule.matches(kind, names)]

    def with_defaults(self, changes: Mapping[str, Any]) -> RuleSet:
        return replace(self, defaults=replace(self.defaults, **changes))

    def to_document(self) -> dict[str, Any]:
        """As a recipe file holds it."""
        usual = vars(Settings())
        changed = {name: value for name, value in vars(self.defaults).items() if value != usual[name]}
        return {"version": RECIPE_VERSION, **_as_json(changed), "rules": [_rule_document(rule) for rule in self.rules]}


def _rule_document(rule: Rule) -> dict[str, Any]:
    document = {"match": rule.match}
    if rule.op is not None:
        document["op"] = rule.op
    return document | _as_json(dict(sorted(rule.changes.items())))


def _as_json(changes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: method_document(value) if name == "method" else value for name, value in changes.items()}
