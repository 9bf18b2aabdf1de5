"""Experts that a checkpoint stores stacked in one tensor, as matrices with names of their own.

transformers holds all experts of a mixture in two parameters. Most checkpoints store each expert's matrices apart, and
transformers stacks them as it loads. Others store the stacks. `with_separate_experts` makes those look like the rest,
under the names that vLLM reads, and `LoadingRules` stacks them again.
"""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from calibrant.errors import CalibrantError
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.checkpoint.stored import StoredTensor

# The matrices of one expert that each stack holds, one above the other.
MATRICES = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}
_LAYER_NUMBER = re.compile(r"\.\d+\.")


def skeleton(config: Any) -> Any:
    """The config's model, without memory for any tensor."""
    try:
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=False)
    except ValueError as error:
        raise CalibrantError(
            f"transformers cannot make a causal language model of this {config.model_type!r} config: {error} "
            "Give one that AutoModelForCausalLM loads, or write this one as ONNX."
        ) from error


def is_plain_experts(part: nn.Module) -> bool:
    """Whether it is a mixture's experts, each of which is only two or three matrices as a linear layer has them.

    transformers sets these attributes on every class that takes part in its `ALL_EXPERTS_FUNCTIONS`.
    """
    if not getattr(part, "is_concatenated", False) or not hasattr(part, "has_gate"):
        return False
    return not (part.is_transposed or part.has_bias or part.has_post_expert_norm)


def stacks_of(experts: nn.Module) -> tuple[str, str]:
    """The names of its two parameters, in running order."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


class LoadingRules:
    """Which parameter each stored tensor goes to, by transformers' rules and by those for separate experts."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._state = model.state_dict()
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._own = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self.added = list(stacking_rules(model))
        self._converter_of = {pattern: rule for rule in (*self.added, *self._own) for pattern in rule.source_patterns}

    def destination(self, stored: str) -> tuple[str, str | None]:
        """The parameter's name, which the model may lack, and the pattern of the converter that the tensor meets."""
        name, pattern = self._renamed(stored, self._renamings, [*self._own, *self.added])
        if name not in self._state and (plain := self._renamed(stored, [], []))[0] in self._state:
            return plain
        return name, pattern

    def has(self, name: str) -> bool:
        """Whether the model has this parameter or buffer."""
        return name in self._state

    def converter(self, pattern: str) -> WeightConverter:
        return self._converter_of[pattern]

    def needs_added(self, stored: str) -> bool:
        """Whether transformers alone would not know where this tensor goes."""
        return self.has(self.destination(stored)[0]) and not self.has(
            self._renamed(stored, self._renamings, self._own)[0]
        )

    def _renamed(self, stored: str, renamings: list[Any], converters: list[Any]) -> tuple[str, str | None]:
        return rename_source_key(stored, renamings, converters, self._model.base_model_prefix, self._state)


def stacking_rules(model: nn.Module) -> Iterator[WeightConverter]:
    """What transformers needs to stack this model's experts, if they are stored apart."""
    for stack in sorted({stack for part in model.modules() if is_plain_experts(part) for stack in stacks_of(part)}):
        sources = [f".experts.*.{matrix}.weight" for matrix in MATRICES[stack]]
        joining = [Concatenate(dim=1)] if len(sources) > 1 else []
        yield WeightConverter(sources, f".experts.{stack}", [MergeModulelist(dim=0), *joining])


def stored_stacks(files: CheckpointFiles) -> dict[str, str]:
    """The stored tensors that are stacks of plain experts, each with its parameter's name."""
    if not any(len(shape) == 3 for shape in files.shapes.values()):
        return {}
    model = skeleton(files.config)
    rules = LoadingRules(model)
    parts = {name: part for name, part in model.named_modules() if is_plain_experts(part) and name.endswith(".experts")}
    stacks = {
        f"{name}.{stack}": getattr(part, stack).shape for name, part in parts.items() for stack in stacks_of(part)
    }
    found = {stored: rules.destination(stored) for stored, shape in files.shapes.items() if len(shape) == 3}
    return {
        stored: name
        for stored, (name, pattern) in found.items()
        if pattern is None and stacks.get(name) == files.shapes[stored]
    }


def with_separate_experts(files: CheckpointFiles, stacks: Mapping[str, str]) -> CheckpointFiles:
    """The checkpoint with each expert's matrices in place of these `stored_stacks`."""
    tensors: dict[str, StoredTensor] = {}
    for stored, tensor in files.tensors.items():
        tensors |= _separated(stored, stacks[stored], tensor) if stored in stacks else {stored: tensor}
    return files.seen_as(tensors)


def _separated(stored: str, parameter: str, stack: StoredTensor) -> dict[str, StoredTensor]:
    """The names keep the checkpoint's way to the decoder layer, and take transformers' from there."""
    in_layer, _, stack_name = _LAYER_NUMBER.split(parameter, maxsplit=1)[1].rpartition(".")
    layer = stored.removesuffix(_LAYER_NUMBER.split(stored, maxsplit=1)[1])
    matrices = MATRICES[stack_name]
    count, rows, columns = stack.shape
    shape = (rows // len(matrices), columns)
    names = [f"{layer}{in_layer}.{expert}.{matrix}.weight" for expert in range(count) for matrix in matrices]
    size = math.prod(shape) * stack.dtype.itemsize
    return {name: replace(stack, offset=stack.offset + index * size, shape=shape) for index, name in enumerate(names)}
