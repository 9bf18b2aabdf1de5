"""Turns the recipe into the types that each tensor may take, and refuses settings that a checkpoint cannot honour."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from calibrant.core.recipes.rules import Rule, RuleSet
from calibrant.core.recipes.settings import AUTO, NONE, Settings
from calibrant.errors import CalibrantError, some_names, suggestion, warn
from calibrant.llm.container import Container, MatrixRole, Slot
from calibrant.llm.formats import CheckpointFormat

_RULE_SETTINGS = frozenset({"exclude", "weights"})
_DEFAULT_SETTINGS = _RULE_SETTINGS | {"activations", "block_size", "embeddings", "smoothing"}
# With --weights alone, the embedding and the head get at least this many bits, as llama.cpp's head does.
_TABLE_BITS = 6.5
_SMALLEST_BLOCK = 32  # of any type


@dataclass(frozen=True)
class CheckpointJob:
    """The checked arguments of one run."""

    target: CheckpointFormat
    rules: RuleSet
    max_bytes: int | None
    verify: bool
    protected: Sequence[Path]  # the files that the result must never overwrite, besides the model's
    device: str | None = None
    workers: int | None = None
    template: Path | None = None


@dataclass(frozen=True)
class TypeRequest:
    """Tensors that must take one type, and the types that are open to them."""

    slots: Sequence[Slot]
    types: Sequence[str]  # the smallest first
    reason: str

    @property
    def is_open(self) -> bool:
        return len(self.types) > 1

    def size(self, type_name: str) -> int:
        return sum(slot.options[type_name].size for slot in self.slots)


def refuse_what_does_not_apply(job: CheckpointJob, graph_arguments: Sequence[str]) -> None:
    """`graph_arguments` names those that the user gave, and that only a graph has a use for."""
    usual = vars(Settings())
    changed = [name for name, value in vars(job.rules.defaults).items() if value != usual[name]]
    refused = [*(name for name in changed if name not in _DEFAULT_SETTINGS), *graph_arguments]
    if job.template and not job.target.takes_templates:
        refused.append("template")
    if refused:
        raise CalibrantError(
            f"The target {job.target.name} has no use for {', '.join(refused)}. Leave that out; it takes --weights, "
            "--max-size, --exclude, --recipe, --device and --workers. GGUF also takes --template, and "
            "compressed-tensors --activations and --block-size."
        )
    if job.target.block_sizes and job.rules.defaults.block_size and "fp" in (job.rules.defaults.weights or ""):
        raise CalibrantError(
            f"The type {job.rules.defaults.weights} fixes which weights share a scale. Leave out --block-size."
        )
    for rule in job.rules.rules:
        if extra := sorted(set(rule.changes) - _RULE_SETTINGS):
            raise CalibrantError(
                f"The rule {rule} sets {', '.join(extra)}, but for {job.target.name} a rule can set only weights and "
                "exclude. Leave that out of the rule."
            )


def requests_for(job: CheckpointJob, container: Container, stored_as: Mapping[str, str]) -> list[TypeRequest]:
    """One for each set of fused slots. It reads no weights.

    `stored_as` gives each tensor's name in the user's files, which differs where stacked experts were taken apart.
    """
    stored_as = {name: name for name in container.slots} | dict(stored_as)
    _check_rules_match(job.rules, container, stored_as)
    _check_something_divides(job, container)
    fused: dict[str, list[TypeRequest]] = {}
    substituted = []
    for slot in container.slots.values():
        request, asked = _request(job, container, slot, stored_as)
        if asked and asked not in request.types:
            substituted.append(slot.name)
        fused.setdefault(slot.fused, []).append(request)
    requests = [_joined(members, job.target) for members in fused.values()]
    if substituted:
        warn(
            f"The rows of {some_names(substituted, 2)} do not divide into blocks of the type that was asked for, so "
            "they get the nearest type in size. With --max-size, Calibrant chooses among the types that fit."
        )
    return requests


def are_excluded(rules: RuleSet, tensors: Collection[str]) -> bool:
    """Whether the rules leave all of these stacks of experts in float."""

    last_rules = (_last_rule(rules, "Linear", _aliases(name)) for name in tensors)
    return all(replace(rules.defaults, **(rule.changes if rule else {})).exclude for rule in last_rules)


def _last_rule(rules: RuleSet, kind: str, names: Sequence[str]) -> Rule | None:
    """The one that decides for a matrix, if any matches."""
    matching = rules.matching(kind, names)
    return matching[-1] if matching else None


def _check_something_divides(job: CheckpointJob, container: Container) -> None:
    slots = container.slots.values()
    if (
        all(list(slot.options) == [container.float_type] for slot in slots)
        and job.rules.defaults.weights != container.float_type
    ):
        widths = " and ".join(map(str, sorted({slot.shape[1] for slot in slots})))
        raise CalibrantError(
            f"Nothing can be quantized: this model's rows have {widths} weights, and the types of {job.target.name} "
            f"need a multiple of {_SMALLEST_BLOCK}. Write it as ONNX, or give --weights {container.float_type}."
        )


def check_experts_are_packed(job: CheckpointJob, container: Container, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuse a model that is mostly stacks of experts which the format cannot hold, unless they are excluded."""
    stacks = [name for name in container.left_in_float if len(shapes[name]) == 3]
    in_stacks = sum(math.prod(shapes[name]) for name in stacks)
    in_slots = sum(math.prod(slot.shape) for slot in container.slots.values())
    if in_stacks > in_slots and not are_excluded(job.rules, stacks):
        raise CalibrantError(
            f"Most of this model's weights are experts, such as {stacks[0]}, of a kind that neither vLLM nor "
            f"transformers loads from {job.target.name}. To quantize only the other layers, give {_excluding(stacks)}."
        )


def _request(
    job: CheckpointJob, container: Container, slot: Slot, stored_as: Mapping[str, str]
) -> tuple[TypeRequest, str | None]:
    """The request for one slot, and the type that the user named for it, if any."""
    rule = _last_rule(job.rules, _kind(slot), _aliases(slot.name, stored_as[slot.name]))
    changes = rule.changes if rule else {}
    settings = replace(job.rules.defaults, **changes)
    origin = f"the rule {rule}" if rule else "the settings"
    is_table = slot.role in (MatrixRole.EMBEDDING, MatrixRole.HEAD)
    if settings.exclude and container.float_type not in slot.options:
        stacks = {stored_as[name] for name, each in container.slots.items() if each.role is MatrixRole.EXPERT}
        all_stacks = f" To leave all in float, give {_excluding(stacks)}." if slot.name != stored_as[slot.name] else ""
        raise CalibrantError(
            f"{stored_as[slot.name]} belongs to an expert, which {job.target.name} cannot leave in float by itself. "
            f"Narrow the exclusion, or give the experts int8 weights by a rule.{all_stacks}"
        )
    if settings.exclude or (slot.role is MatrixRole.EMBEDDING and not settings.embeddings):
        return TypeRequest([slot], [container.float_type], f"excluded by {origin}"), None

    asked = settings.weights
    if list(slot.options) == [container.float_type] and asked != container.float_type:
        reason = f"its rows of {slot.shape[1]} weights are no multiple of {_SMALLEST_BLOCK}"
        return TypeRequest([slot], [container.float_type], reason), None
    has_size = job.max_bytes is not None
    if asked is None and not job.target.mixes_by_default and not has_size:
        return TypeRequest([slot], [next(iter(slot.options))], "the target's default"), None
    if asked is None or (is_table and has_size and "weights" not in changes):
        mixed = [name for name, option in slot.options.items() if option.is_mixed]
        return TypeRequest([slot], mixed, "chosen by its effect on the output"), None

    bits = _bits_of(asked, job, container)
    if is_table and "weights" not in changes and bits < _TABLE_BITS:
        wide_enough = [name for name in slot.options if _bits(slot, name) >= _TABLE_BITS]
        return TypeRequest([slot], wide_enough[:1], f"a table gets at least {_TABLE_BITS} bits"), None
    if asked in slot.options:
        return TypeRequest([slot], [asked], f"set by {origin}"), asked
    nearest = min(slot.options, key=lambda name: abs(_bits(slot, name) - bits))
    return TypeRequest([slot], [nearest], f"its rows do not divide into blocks of {asked}"), asked


def _bits(slot: Slot, type_name: str) -> float:
    block_format = slot.options[type_name].format
    return block_format.bits_per_weight if block_format else 16.0


def _bits_of(type_name: str, job: CheckpointJob, container: Container) -> float:
    """Of a type that the user named, which must be one that the container offers."""
    target, activations = job.target, job.rules.defaults.activations
    if type_name in target.types:
        return target.types[type_name].bits_per_weight
    for slot in container.slots.values():
        if type_name in slot.options:
            return _bits(slot, type_name)
    offered = dict.fromkeys(name for slot in container.slots.values() for name in slot.options)
    settings = "these settings" if activations in (AUTO, NONE) else f"--activations {activations}"
    raise CalibrantError(
        f"With {settings}, {target.name} takes no {type_name} weights. Choose from {', '.join(offered)}, "
        "or another --target."
    )


def _joined(members: Sequence[TypeRequest], target: CheckpointFormat) -> TypeRequest:
    slots = [member.slots[0] for member in members]
    types = [name for name in members[0].types if all(name in member.types for member in members)]
    if not types:
        raise CalibrantError(
            f"In {target.name}, {some_names([slot.name for slot in slots], 3)} must all have one type, since the "
            "runtime fuses them. Make the rule or exclusion match them all."
        )
    narrowest = min(members, key=lambda member: len(member.types))
    return TypeRequest(slots, types, narrowest.reason)


def _kind(slot: Slot) -> str:
    return "Embedding" if slot.role is MatrixRole.EMBEDDING else "Linear"


def _aliases(*names: str) -> list[str]:
    return [alias for name in names for alias in (name, name.removesuffix(".weight"))]


def _excluding(stacks: Collection[str]) -> str:
    """The flags that exclude these stacks in every decoder layer."""
    return " ".join(sorted({f"--exclude '*.{name.removesuffix('.weight').rpartition('.')[2]}'" for name in stacks}))


def _check_rules_match(rules: RuleSet, container: Container, stored_as: Mapping[str, str]) -> None:
    """A rule that matches nothing is a mistake. One that names a matrix which stays float anyway is none."""
    known: Mapping[str, Sequence[str]] = {
        **{name: ["Linear", *_aliases(name, stored_as[name])] for name in container.left_in_float},
        **{name: [_kind(slot), *_aliases(name, stored_as[name])] for name, slot in container.slots.items()},
    }
    for rule in rules.rules:
        if not any(rule.matches(kind, names) for kind, *names in known.values()):
            names = ["Linear", "Embedding", *_aliases(*{stored_as[name]: None for name in known})]
            raise CalibrantError(
                f"The rule or exclusion {rule} matches no matrix.{suggestion(rule.op or rule.match, names)} "
                "Names are those in the checkpoint; * stands for any text."
            )
