"""The layers that the report offers to leave in float: those where that would help, by names that select just them."""

from __future__ import annotations

import glob
import json
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from calibrant.core.network.graph import Network
from calibrant.core.recipes.rules import Rule, aliases_of
from calibrant.evaluate.analysis import Step
from calibrant.evaluate.metrics import decibels

_MOST_LAYERS = 6
# A step whose own error is this far below the outputs', or below the worst step's, is not what holds the model back.
_NEGLIGIBLE_DB = 10.0


@dataclass(frozen=True)
class Exclusion:
    step: Step
    advice: str
    paste: Sequence[str]  # flags and rules


def helpful_exclusions(
    steps: Sequence[Step], masked: Collection[str], network: Network, output_sqnr: float
) -> list[Exclusion]:
    """Steps that read a quantized mask come first, and then those with the largest error of their own.

    Args:
        steps: Those of the quantized model.
        masked: The quantized tensors that hold masks.
        network: The float model, which the flags will be applied to.
        output_sqnr: That of the worst output.
    """
    worst = min((step.own.sqnr_db for step in steps), default=0.0)
    # Errors add up over the layers, so the worst ones matter even where each is well below the total.
    bar = min(max(output_sqnr, 0.0) + 2 * _NEGLIGIBLE_DB, max(worst, 0.0) + _NEGLIGIBLE_DB)
    reading_masks = [step for step in steps if not set(masked).isdisjoint(step.reads)]
    others = [step for step in steps if step.own.sqnr_db < bar and step not in reading_masks]
    exclusions: list[Exclusion] = []
    offered = list(reading_masks)
    for step in sorted(others, key=lambda step: step.own.sqnr_db):
        offered += [step, *_magnified_by(step, steps)]
    for step in dict.fromkeys(offered):
        if len(exclusions) < _MOST_LAYERS and (pattern := _pattern_for(step, network)):
            exclusions.append(_exclusion(step, pattern, step in reading_masks))
    return exclusions


def _magnified_by(step: Step, steps: Sequence[Step]) -> list[Step]:
    """The layer before a step, if the step blows up the small error that it gets. It would do so in float too."""
    before = [each for each in steps[: steps.index(step)] if each.weighted][-1:]
    inherited = decibels(step.accumulated.signal, max(step.accumulated.noise - step.own.noise, 0.0))
    matters = inherited < step.own.sqnr_db + _NEGLIGIBLE_DB
    return [each for each in before if matters and inherited < each.accumulated.sqnr_db - _NEGLIGIBLE_DB]


def _pattern_for(step: Step, network: Network) -> str | None:
    """A node's name may be lost, or also be a kind of operator or a tensor. Its output's name then serves."""
    for name in (step.node, step.tensor):
        pattern = "".join(char if char.isprintable() else "?" for char in glob.escape(name))
        rule = Rule(pattern, None, {})
        if sum(rule.matches(op.kind, aliases_of(network, op)) for op in network.ops) == 1:
            return pattern
    return None


def _exclusion(step: Step, pattern: str, reads_masks: bool) -> Exclusion:
    flag = f"--exclude {shlex.quote(pattern)}"
    if step.weighted:
        rule = json.dumps({"match": pattern, "activations": "none"})
        return Exclusion(step, "Leave it in float, or quantize only its weights:", [flag, rule])
    cause = "It reads mask values, which leave no steps for the real ones. " if reads_masks else ""
    return Exclusion(step, f"{cause}Leave it in float:", [flag])
