"""Finds out how a module's owner calls it, by trying the first batch.

A signature cannot tell whether the second value of `(x, y)` is a label or an optional argument, nor whether `forward`
wants a dict's entries or the dict. So each possible binding is tried, and each doubtful argument is left out once:

- If the module fails with it, never reads it, or only adds a loss for it, it is no input.
- Otherwise it is an input.

Wherever that verdict could be wrong, a warning names the argument.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from calibrant.backends.torch.binding import LABEL_NAMES, Argument, Binding, Parameter, part_at, possible_bindings
from calibrant.backends.torch.calling import Caller, holds_list_of_numbers, input_names, output_tensors
from calibrant.backends.torch.dispatch import Intercepting, tensors_in
from calibrant.backends.torch.evaluation import evaluating
from calibrant.backends.torch.layers import check_module
from calibrant.data import Data, InputSpec, batches
from calibrant.data.item import Item, as_lazy
from calibrant.data.sources import forked, items
from calibrant.errors import CalibrantError, some_names, warn

_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True)
class _Trial:
    """A call that succeeded."""

    caller: Caller
    outputs: list[torch.Tensor]
    unread: frozenset[str]  # the input tensors that no operator read

    @property
    def binding(self) -> Binding:
        return self.caller.binding

    @property
    def scalar_count(self) -> int:
        return sum(output.ndim == 0 for output in self.outputs)

    def has_outputs_of(self, other: _Trial) -> bool:
        return len(self.outputs) == len(other.outputs) and all(map(torch.equal, self.outputs, other.outputs))


@dataclass(frozen=True)
class _Probe:
    module: torch.nn.Module
    item: Item
    batch_size: int | None
    added: Mapping[str, Any]

    def run(self, binding: Binding) -> _Trial:
        caller = Caller.of(self.module, binding, self.item, self.added)
        alone = Data([caller.flat_item(self.item)], batch_size=self.batch_size)
        batch = next(batches(alone, caller.specs))
        inputs = caller.inputs(batch.feed)
        unread = {id(value): name for name, value in inputs.items() if torch.is_tensor(value)}

        def note_reads(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            for tensor in tensors_in((args, kwargs)):
                unread.pop(id(tensor), None)
            return operator(*args, **kwargs)

        # Each trial starts from the same state and draws the same random numbers.
        with torch.random.fork_rng(devices=[]), evaluating(self.module), Intercepting(note_reads):
            result = caller.call(inputs, batch.record.origin)
        return _Trial(caller, list(output_tensors(result).values()), frozenset(unread.values()))

    def attempt(self, binding: Binding) -> _Trial | None:
        try:
            with warnings.catch_warnings(action="ignore"):  # about a call that the owner never makes
                return self.run(binding) if binding.arguments else None
        except CalibrantError:
            return None

    def first_success(self, binding: Binding) -> _Trial | None:
        return next(filter(None, map(self.attempt, self._variants(binding))), None)

    def without_needless(self, trial: _Trial) -> _Trial:
        for argument in reversed(trial.binding.arguments):
            fewer = self.attempt(trial.binding.without(argument)) if argument.is_doubtful else None
            if fewer and self._is_needless(argument, trial, fewer):
                trial = fewer
        return trial

    def _is_needless(self, argument: Argument, given: _Trial, left_out: _Trial) -> bool:
        if given.scalar_count > left_out.scalar_count and (argument.is_named_as_label or _is_positional(argument)):
            return True  # it adds a loss
        if not given.has_outputs_of(left_out):
            return False
        value = part_at(self.item.arrays, argument.path)
        names = input_names(argument.name, value)
        if argument.is_named_as_label or given.unread.issuperset(names):
            return True
        # A number may matter in a later batch. A text under a key that `forward` does not name is an id or a note.
        texts = {spec.name for spec in given.caller.specs if spec.dtype == object}
        return texts.issuperset(names) and not _is_positional(argument)

    def _variants(self, binding: Binding) -> Iterator[Binding]:
        """With all of the doubtful arguments, then without one of them, then without more and more."""
        doubtful = [argument for argument in binding.arguments if argument.is_doubtful]
        doubtful.sort(key=lambda argument: argument.is_named_as_label)
        dropped = [(), *((argument,) for argument in reversed(doubtful))]
        dropped += [tuple(doubtful[-count:]) for count in range(2, len(doubtful) + 1)]
        for arguments in dropped:
            variant = binding.without(*arguments)
            yield variant
            if holds_list_of_numbers(variant.values(self.item)):
                yield replace(variant, lists_are_tensors=False)


def find_caller(module: torch.nn.Module, data: Data) -> tuple[Caller, Data]:
    """How to call the module, and the data, which is still whole even if it was a generator."""
    check_module(module)
    parameters = _parameters(module)
    reader_specs = _specs_for_readers(parameters, data)
    data, peeked = forked(data)
    item = next(items(peeked, reader_specs), None)
    if item is None:
        raise CalibrantError(f"There are no samples in {data}. Give at least one batch, and about a hundred samples.")
    # A decoder's cache is no tensor, and nothing here would use it.
    added = {"use_cache": False} if any(parameter.name == "use_cache" for parameter in parameters) else {}
    probe = _Probe(module, item, data.batch_size, added)

    bindings = possible_bindings(parameters, item)
    trials = filter(None, map(probe.first_success, bindings))
    trial = next(trials, None) or probe.run(bindings[0])  # which raises the likeliest binding's error
    if _drops_part_of_a_list(trial, bindings) and (whole := next(trials, None)):
        trial = _part_or_whole(trial, whole, item)
    trial = probe.without_needless(trial)
    for message in _doubts(trial.caller, bindings, item):
        warn(message)

    caller = trial.caller
    if item.file or data.is_path or data.tokenizer is not None:
        caller = replace(caller, specs=tuple(_with_shape(spec, reader_specs, caller, item) for spec in caller.specs))
    return caller, data


def _parameters(module: torch.nn.Module) -> list[Parameter]:
    if isinstance(module, torch.nn.DataParallel):
        return _parameters(module.module)
    uncompiled = getattr(module, "_orig_mod", module)
    return list(inspect.signature(uncompiled.forward).parameters.values())


def _specs_for_readers(parameters: Sequence[Parameter], data: Data) -> list[InputSpec]:
    """Readers of text and images go by a model's inputs. A module declares none, so they get the usual ones."""
    names = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    first = names[0] if names else "input_0"
    if data.tokenizer is None:
        return [InputSpec(first, np.dtype(np.float32), (None, 3, None, None))]
    tokens = [name for name in _TOKEN_INPUTS if name in names]
    if "input_ids" not in tokens and first not in tokens:
        tokens.insert(0, first)
    return [InputSpec(name, np.dtype(np.int64), (None, None)) for name in tokens]


def _with_shape(spec: InputSpec, reader_specs: Sequence[InputSpec], caller: Caller, item: Item) -> InputSpec:
    """The input with the shape that the readers were told, if the data has it."""
    for usual in reader_specs:
        if usual.name == spec.name:
            value = caller.binding.values(item)[spec.name]
            if usual.accepts(as_lazy(value, spec.name, item.origin).shape):
                return replace(spec, shape=usual.shape)
    return spec


def _drops_part_of_a_list(trial: _Trial, bindings: Sequence[Binding]) -> bool:
    """Whether `forward` got only the start of a tuple, though it might take all of it as one list."""
    return len(trial.binding.arguments) == 1 and bindings[-1].arguments[0].path == () and bool(trial.caller.unused)


def _part_or_whole(part: _Trial, whole: _Trial, item: Item) -> _Trial:
    """`module(batch[0])` and `module(batch)` both run. A last value with one entry for each sample is a label."""
    name = whole.binding.arguments[0].name
    if whole.has_outputs_of(part):
        return part
    last = as_lazy(part_at(item.arrays, (-1,)), name, item.origin)
    if len(last.shape) <= 1:
        warn(
            f"forward takes a tensor or a list as {name!r}. It was given only the first value of each batch, and the "
            "rest was taken for a label. To give it the whole list, wrap each batch in a tuple: (batch,)."
        )
        return part
    warn(
        f"forward takes a tensor or a list as {name!r}. It was given each whole batch as a list. If the last value is "
        f"a label, give dicts instead: {{{name!r}: ..., 'label': ...}}."
    )
    return whole


def _doubts(caller: Caller, bindings: Sequence[Binding], item: Item) -> Iterator[str]:
    """Each decision that the module's owner might have made otherwise."""
    remedy = "To be sure, give dicts with the names of forward's arguments, and labels under 'label'."
    kept = caller.binding.arguments
    for argument in kept:
        if argument.is_doubtful and _could_be_a_label(argument, part_at(item.arrays, argument.path)):
            yield f"The batches' {argument.name!r} is an input of forward, and was not taken for a label. {remedy}"

    by_path = {argument.path: argument for binding in bindings for argument in binding.arguments}
    positions = [path for path in caller.unused if isinstance(path[-1], int)]
    for path in positions:
        optional = by_path.get(path)
        if optional and not optional.is_named_as_label:
            yield f"Value {path[-1] + 1} of each batch was not given to forward as {optional.name!r}. {remedy}"
        elif path != positions[0]:
            yield f"Value {path[-1] + 1} of each batch is neither an argument of forward nor the label. Leave it out."

    keys = [str(path[-1]) for path in caller.unused if path not in positions and path[-1] not in LABEL_NAMES]
    if keys:
        yield f"forward does not use the batches' {some_names(keys)}. Rename what it should get, or leave that out."


def _could_be_a_label(argument: Argument, value: Any) -> bool:
    if argument.is_named_as_label:
        return True
    if not _is_positional(argument) or value is None or isinstance(value, bool | str):
        return False
    is_mask = "mask" in argument.name and len(getattr(value, "shape", ())) > 1
    return not is_mask


def _is_positional(argument: Argument) -> bool:
    return isinstance(argument.path[-1], int)
