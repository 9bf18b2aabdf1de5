"""Cuts a module into the sections of the walk: each ends just before the layers that read one tensor.

A whole module, and one decoder layer of a language model, are cut in the same way. Their calls are recorded as tapes,
and the sections run only those, so they need no lock.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from calibrant.backends.torch.calling import Caller
from calibrant.backends.torch.describe import residual_name, tensor_name
from calibrant.backends.torch.evaluation import evaluating
from calibrant.backends.torch.layers import linear, output_axis
from calibrant.backends.torch.replay import Replay
from calibrant.backends.torch.schedule import Schedule, SectionSteps, groups_in_order, last_uses
from calibrant.backends.torch.tape import LayerCall, Tape, norm_of, record
from calibrant.core.network.layers import Layer
from calibrant.core.stats import as_float32
from calibrant.data import Batch
from calibrant.errors import CalibrantError
from calibrant.flow.spill import Live
from calibrant.support.progress import track

_NORM_TOLERANCE = 0.02  # leaves room for 16-bit floats, whose sums depend on their order


RunExperts = Callable[..., torch.Tensor]
"""Gets the rounded matrices of a mixture's experts by name, or none for the float ones, and then the call's tensors."""


@dataclass(frozen=True)
class TapeSection:
    """A `Section` that may also end before the experts of a mixture.

    Their input is then live under `tensor_name(next_experts, "input")`, and their routing under `routing_names`.
    """

    next_layers: Sequence[Layer]
    next_experts: str | None
    kept: Collection[str]
    work: Mapping[int, tuple[Tape, SectionSteps]]  # by the batch's position
    modules: Mapping[str, Any]  # by layer name
    experts: Mapping[str, RunExperts]
    device: torch.device
    rounded: dict[str, Any]  # shared by all sections: the weights that some step still needs

    @contextmanager
    def load(self, rounded: Mapping[str, Any]) -> Iterator[TapeSection]:
        for name, weights in rounded.items():
            is_matrix = name not in self.experts
            self.rounded[name] = torch.as_tensor(weights).to(self.modules[name].weight) if is_matrix else weights
        yield self

    def run_float(self, live: Live, batch: Batch) -> Live:
        return self._run(live, batch, is_float=True)

    def run_rounded(self, live: Live, batch: Batch) -> Live:
        return self._run(live, batch, is_float=False)

    @torch.no_grad()
    def _run(self, live: Live, batch: Batch, is_float: bool) -> Live:
        tape, planned = self.work[batch.record.position]
        replay = Replay(tape, live, self.device)
        for step, freed in last_uses(planned).items():
            if isinstance(step, LayerCall):
                replay.run_layer(step, self._layer(step.layer, {} if is_float else self.rounded))
            else:
                replay.run_operator(step)
            for value in freed:
                replay.free(value)

        if planned.outputs:
            return {name: replay.tensor(ref).contiguous().cpu().numpy() for name, ref in planned.outputs.items()}
        if is_float and tape.position == batch.record.position:
            for call in planned.calls:
                _check_input(call, replay.tensor(call.input), batch)
        return {value: replay.as_bytes(value) for value in planned.added} | self._for_the_solver(planned, replay)

    def _for_the_solver(self, planned: SectionSteps, replay: Replay) -> dict[str, np.ndarray]:
        """What the layers that follow read, and the residual that their output lands on."""
        name = self.next_experts or self.next_layers[0].name
        input_name = self.next_layers[0].input if self.next_layers else tensor_name(name, "input")
        values = {}
        if rows := [_rows(replay.tensor(call.input)) for call in planned.calls if math.prod(call.input.shape)]:
            values[input_name] = rows[0] if len(rows) == 1 else np.concatenate(rows)
        if self.next_experts:
            routing = (replay.tensor(ref).contiguous().cpu().numpy() for ref in planned.calls[0].routing)
            values |= dict(zip(routing_names(name), routing, strict=True))
        if planned.residual:
            residual = _rows(replay.tensor(planned.residual.tensor))
            values[residual_name(name)] = (
                residual if planned.residual.factor == 1 else residual / planned.residual.factor
            )
        return values

    def _layer(self, name: str, rounded: Mapping[str, Any]) -> Callable[..., torch.Tensor]:
        if name in self.experts:
            return partial(self.experts[name], rounded.get(name, {}))
        module = self.modules[name]
        matrix = rounded[name] if name in rounded else module.weight.movedim(output_axis(module), 0)
        return lambda given: linear(given.to(matrix), matrix, module.bias)


def routing_names(experts: str) -> tuple[str, str]:
    """What the walk calls the numbers of each token's experts, and their weights."""
    return f"{experts}.chosen", f"{experts}.weights"


def _rows(tensor: torch.Tensor) -> np.ndarray:
    return as_float32(tensor).reshape(-1, tensor.shape[-1])


def record_module(caller: Caller, modules: Mapping[str, nn.Module], batches: Sequence[Batch]) -> dict[int, Tape]:
    """A tape of the whole module for each batch, by its position."""
    tapes = {}
    for batch in track(batches, "Recording batches", len(batches)):
        call = partial(caller.call, caller.inputs(batch.feed), batch.record.origin)
        with evaluating(caller.module):
            tapes[batch.record.position] = record(call, modules, batch.record.position, live={})
    return tapes


def cut_into_sections(
    tapes: Mapping[int, Tape],
    modules: Mapping[str, Any],
    layers: Sequence[Layer],
    experts: Mapping[str, RunExperts] | None = None,
    handed_on: Collection[str] = (),
) -> Iterator[TapeSection]:
    """The sections that lead to each group of these layers.

    Args:
        tapes: One for each batch, by its position. Batches may share one.
        modules: The module of each layer, and of each mixture's experts, by its name.
        layers: The linear layers to solve.
        experts: The experts to solve, by their module's name.
        handed_on: If given, a last section gives the tapes' outputs, and only these values stay live after it.
    """
    by_name = {layer.name: layer for layer in layers}
    experts = experts or {}
    schedules = {tape: Schedule(tape) for tape in tapes.values()}
    given = {name: device for tape in schedules for name, device in tape.inputs.items()}
    solved: set[str] = set()
    rounded: dict[str, Any] = {}

    def section(group: Sequence[str], kept: Collection[str], work: Mapping[Tape, SectionSteps]) -> TapeSection:
        by_position = {position: (tape, work[tape]) for position, tape in tapes.items()}
        linear_layers = [by_name[name] for name in group if name in by_name]
        next_experts = next((name for name in group if name in experts), None)
        device = next(modules[group[0]].parameters()).device if group else next(iter(given.values()))
        return TapeSection(linear_layers, next_experts, kept, by_position, modules, experts, device, rounded)

    for group in groups_in_order(list(schedules)):
        first = group[0]
        work = {tape: schedule.advance_to(first, solved) for tape, schedule in schedules.items()}
        inputs = [by_name[first].input] if first in by_name else [tensor_name(first, "input"), *routing_names(first)]
        live = (schedule.live for schedule in schedules.values())
        yield section(group, {*given, *inputs, residual_name(first)}.union(*live), work)

        solved.update(group)
        for name in list(rounded):
            if not any(schedule.needs_weight(name) for schedule in schedules.values()):
                del rounded[name]
    if handed_on:
        yield section((), handed_on, {tape: schedule.finish() for tape, schedule in schedules.items()})


def _check_input(call: LayerCall, replayed: torch.Tensor, batch: Batch) -> None:
    if math.isfinite(call.input_norm) and not math.isclose(norm_of(replayed), call.input_norm, rel_tol=_NORM_TOLERANCE):
        raise CalibrantError(
            f"On {batch.record.origin}, the input of {call.layer!r} does not follow from PyTorch's operators alone: "
            "NumPy or an extension writes into a tensor. Register that code with torch.library, or give no data."
        )
