"""Experts that a checkpoint stores stacked in one tensor, as matrices with names of their own.

transformers holds all experts of a mixture in two parameters. Most checkpoints store each expert's matrices apart, and
transformers stacks them as it loads. Others store the stacks. `with_separate_experts` makes those look like the rest,
under the names that vLLM reads, and `LoadingRules` stacks them again.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from calibrant.errors import CalibrantError
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.checkpoint.stored import StoredTensor

_LAYER_NUMBER = re.compile(r"\.\d+\.")


class Stack(NamedTuple):
    """A stored tensor that holds a matrix or two for each expert."""

    parameter: str
    matrices: tuple[str, ...]  # their names
    is_transposed: bool  # they are stored as (inputs, outputs)


def skeleton(config: Any, auto_class: Any = transformers.AutoModelForCausalLM) -> Any:
    """The config's model, without memory for any tensor."""
    try:
        with torch.device("meta"):
            return auto_class.from_config(copy.deepcopy(config), trust_remote_code=False)
    except ValueError as error:
        raise CalibrantError(
            f"transformers cannot make a causal language model of this {config.model_type!r} config: {error} "
            "Give one that AutoModelForCausalLM loads, or write this one as ONNX."
        ) from error


def is_experts(part: nn.Module) -> bool:
    """Whether it is a mixture's experts, each of which is two or three linear layers.

    transformers sets these attributes on every class that takes part in its `ALL_EXPERTS_FUNCTIONS`.
    """
    return hasattr(part, "is_concatenated") and hasattr(part, "has_gate") and not part.has_post_expert_norm


def is_plain_experts(part: nn.Module) -> bool:
    """Whether those have no biases, and are laid out as most families' are."""
    return is_experts(part) and bool(part.is_concatenated) and not (part.is_transposed or part.has_bias)


def _matrices_in(experts: nn.Module, stack: str) -> tuple[str, ...]:
    """Those of one expert that a stack holds, one above the other. Where their rows take turns, they count as one."""
    return ("gate_proj", "up_proj") if stack == "gate_up_proj" and experts.is_concatenated else (stack,)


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

    def is_stack(self, name: str) -> bool:
        """Whether this parameter has a matrix for each expert."""
        return self.has(name) and self._state[name].ndim == 3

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
    mixtures = filter(is_experts, model.modules())
    kinds = {(stack, _matrices_in(part, stack), part.is_transposed) for part in mixtures for stack in stacks_of(part)}
    for stack, matrices, is_transposed in sorted(kinds):
        joining = [Concatenate(dim=1)] if len(matrices) > 1 else []
        turning = [Transpose(1, 2)] if is_transposed else []
        sources = [f".experts.*.{matrix}.weight" for matrix in matrices]
        yield WeightConverter(sources, f".experts.{stack}", [MergeModulelist(dim=0), *joining, *turning])


def stored_stacks(files: CheckpointFiles, only_plain: bool = True) -> dict[str, Stack]:
    """The stored tensors that are stacks of experts: plain ones that are stored as they are held, or all."""
    if not any(len(shape) == 3 for shape in files.shapes.values()):
        return {}
    model = skeleton(files.config, files.auto_class)
    rules = LoadingRules(model)
    is_wanted = is_plain_experts if only_plain else is_experts
    parts = {name: part for name, part in model.named_modules() if is_wanted(part) and name.endswith(".experts")}
    found = {}
    for stored, shape in files.shapes.items():
        parameter, pattern = rules.destination(stored) if len(shape) == 3 else ("", None)
        owner, _, stack = parameter.rpartition(".")
        if owner not in parts or stack not in stacks_of(parts[owner]):
            continue
        held = tuple(model.get_parameter(parameter).shape)
        steps = rules.converter(pattern).operations if pattern else []
        is_turned = not only_plain and len(steps) == 1 and isinstance(steps[0], Transpose)
        if is_turned and steps[0].check_dims and shape == held:  # such a step turns only what does not fit
            steps, is_turned = [], False
        if (is_turned or not steps) and shape == ((held[0], held[2], held[1]) if is_turned else held):
            found[stored] = Stack(parameter, _matrices_in(parts[owner], stack), parts[owner].is_transposed != is_turned)
    return found


def with_separate_experts(files: CheckpointFiles, stacks: Mapping[str, Stack]) -> CheckpointFiles:
    """The checkpoint with each expert's matrices, as (outputs, inputs), in place of these `stored_stacks`."""
    tensors: dict[str, StoredTensor] = {}
    for stored, tensor in files.tensors.items():
        tensors |= _separated(tensor, stacks[stored]) if stored in stacks else {stored: tensor}
    return files.seen_as(tensors)


def _separated(tensor: StoredTensor, stack: Stack) -> dict[str, StoredTensor]:
    """The names keep the checkpoint's way to the decoder layer, and take transformers' from there."""
    in_layer = _LAYER_NUMBER.split(stack.parameter, maxsplit=1)[1].rpartition(".")[0]
    layer = tensor.name.removesuffix(_LAYER_NUMBER.split(tensor.name, maxsplit=1)[1])
    count, *sides = tensor.shape
    all_rows, columns = reversed(sides) if stack.is_transposed else sides
    rows = all_rows // len(stack.matrices)
    row_step, column_step = (1, all_rows) if stack.is_transposed else (columns, None)
    separate = {}
    for expert in range(count):
        for index, matrix in enumerate(stack.matrices):
            start = (expert * all_rows * columns + index * rows * row_step) * tensor.dtype.itemsize
            part = replace(tensor, offset=tensor.offset + start, shape=(rows, columns), column_step=column_step)
            separate[f"{layer}{in_layer}.{expert}.{matrix}.weight"] = part
    return separate
