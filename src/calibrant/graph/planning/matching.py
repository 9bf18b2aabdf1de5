"""Applies a recipe's rules to a network's operators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from calibrant.core.network.graph import Network
from calibrant.core.network.layers import Layer
from calibrant.core.recipes.rules import Override, Rule, RuleSet, aliases_of
from calibrant.core.recipes.settings import Settings
from calibrant.errors import CalibrantError, suggestion

_PRECISION_SETTINGS = frozenset({"exclude", "weights", "activations", "granularity", "block_size", "embeddings"})


@dataclass(frozen=True)
class OperatorRequest:
    """What was asked for one operator."""

    settings: Settings
    rule: Rule | None = None  # the user's rule that applies
    reason: str = ""  # why it differs from the defaults
    is_overridden: bool = False

    @property
    def is_ruled(self) -> bool:
        """Whether the user's rule says how precise the operator is to be."""
        return self.rule is not None and not _PRECISION_SETTINGS.isdisjoint(self.rule.changes)


def match_rules(network: Network, layers: Sequence[Layer], rules: RuleSet) -> dict[str, OperatorRequest]:
    """The request for each operator, by name. A rule that matches nothing is a mistake, and is refused."""
    aliases = {op.name: aliases_of(network, op) for op in network.ops}
    for layer in layers:
        aliases[layer.name] += [layer.output, network.after_activation(layer.output)]
    matching = {op.name: rules.matching(op.kind, aliases[op.name]) for op in network.ops}

    for rule in rules.rules:
        if not any(rule in matched for matched in matching.values()):
            known = [name for op in network.ops for name in (op.kind, *aliases[op.name])]
            raise CalibrantError(
                f"The rule or exclusion {rule} matches no operator.{suggestion(rule.op or rule.match, known)} "
                "`calibrant inspect MODEL` lists the layers; * stands for any text."
            )
    return {name: _request(rules.defaults, matched) for name, matched in matching.items()}


def overridden(
    requests: Mapping[str, OperatorRequest], overrides: Mapping[str, Override]
) -> dict[str, OperatorRequest]:
    changed = dict(requests)
    for name, override in overrides.items():
        settings = replace(requests[name].settings, **override.changes)
        changed[name] = replace(requests[name], settings=settings, reason=override.reason, is_overridden=True)
    return changed


def _request(defaults: Settings, matching: Sequence[Rule]) -> OperatorRequest:
    if not matching:
        return OperatorRequest(defaults)
    rule = matching[-1]
    settings = replace(defaults, **rule.changes)
    reason = f"excluded by {rule}" if settings.exclude else f"set by the rule {rule}"
    return OperatorRequest(settings, rule, reason)
