"""Cuts a module into the sections of the walk: each ends just before the layers that read one tensor.

A whole module, and one decoder layer of a language model, are cut in the same way. Their calls are recorded as tapes,
and the sections run only those, so they need no lock.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from calibrant.backends.torch.calling import Caller
from calibrant.backends.torch.describe import residual_name
from calibrant.backends.torch.evaluation import evaluating
from calibrant.backends.torch.layers import output_axis
from calibrant.backends.torch.replay import Replay
from calibrant.backends.torch.schedule import Schedule, SectionSteps, groups_in_order, last_uses
from calibrant.backends.torch.tape import LayerCall, Tape, norm_of, record
from calibrant.core.network.layers import Layer
from calibrant.core.stats import as_float32
from calibrant.data import Batch
from calibrant.errors import CalibrantError
from calibrant.flow.spill import Live
from calibrant.support.progress import track

HIDDEN = "hidden states"  # what is live between two pieces of a model that is walked piece by piece
_NORM_TOLERANCE = 0.02  # leaves room for 16-bit floats, whose sums depend on their order


@dataclass(frozen=True)
class _TapeSection:
    next_layers: Sequence[Layer]
    kept: Collection[str]
    work: Mapping[int, tuple[Tape, SectionSteps]]  # by the batch's position
    modules: Mapping[str, Any]  # by layer name
    device: torch.device
    rounded: dict[str, torch.Tensor]  # shared by all sections: the matrices that some step still needs

    @contextmanager
    def load(self, rounded: Mapping[str, np.ndarray]) -> Iterator[_TapeSection]:
        for name, matrix in rounded.items():
            self.rounded[name] = torch.tensor(matrix).to(self.modules[name].weight)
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
                replay.run_layer(step, self._matrix(step.layer, is_float), self.modules[step.layer].bias)
            else:
                replay.run_operator(step)
            for value in freed:
                replay.free(value)

        if planned.output:
            return {HIDDEN: np.ascontiguousarray(as_float32(replay.tensor(planned.output)))}
        layer = self.next_layers[0]
        added = {value: replay.as_bytes(value) for value in planned.added}
        inputs = [replay.tensor(call.input) for call in planned.calls]
        if is_float and tape.position == batch.record.position:
            for call, tensor in zip(planned.calls, inputs, strict=True):
                _check_input(call, tensor, batch)
        if rows := [as_float32(tensor).reshape(-1, layer.columns) for tensor in inputs if tensor.numel()]:
            added[layer.input] = np.concatenate(rows)
        if planned.residual:
            added[residual_name(layer.name)] = as_float32(replay.tensor(planned.residual)).reshape(-1, layer.outputs)
        return added

    def _matrix(self, name: str, is_float: bool) -> torch.Tensor:
        if not is_float and name in self.rounded:
            return self.rounded[name]
        module = self.modules[name]
        return module.weight.movedim(output_axis(module), 0)


def record_module(caller: Caller, modules: Mapping[str, nn.Module], batches: Sequence[Batch]) -> dict[int, Tape]:
    """A tape of the whole module for each batch, by its position."""
    tapes = {}
    for batch in track(batches, "Recording batches", len(batches)):
        call = partial(caller.call, caller.inputs(batch.feed), batch.record.origin)
        with evaluating(caller.module):
            tapes[batch.record.position] = record(call, modules, batch.record.position, live={})
    return tapes


def cut_into_sections(
    tapes: Mapping[int, Tape], modules: Mapping[str, Any], layers: Sequence[Layer], to_the_end: bool = False
) -> Iterator[_TapeSection]:
    """The sections that lead to each group of these layers.

    Args:
        tapes: One for each batch, by its position. Batches may share one.
        modules: The module of each layer, by its name.
        layers: Those to solve.
        to_the_end: Add a section that gives the tapes' output, as `HIDDEN`.
    """
    by_name = {layer.name: layer for layer in layers}
    schedules = {tape: Schedule(tape) for tape in tapes.values()}
    solved: set[str] = set()
    rounded: dict[str, torch.Tensor] = {}

    def section(group: Sequence[str], kept: Collection[str], work: Mapping[Tape, SectionSteps]) -> _TapeSection:
        device = modules[group[0]].weight.device if group else torch.device("cpu")
        by_position = {position: (tape, work[tape]) for position, tape in tapes.items()}
        return _TapeSection([by_name[name] for name in group], kept, by_position, modules, device, rounded)

    for group in groups_in_order(list(schedules)):
        first = by_name[group[0]]
        work = {tape: schedule.advance_to(first.name, solved) for tape, schedule in schedules.items()}
        live = (schedule.live for schedule in schedules.values())
        yield section(group, {HIDDEN, first.input, residual_name(first.name)}.union(*live), work)

        solved.update(group)
        for name in list(rounded):
            if not any(schedule.needs_weight(name) for schedule in schedules.values()):
                del rounded[name]
    if to_the_end:
        yield section((), {HIDDEN}, {tape: schedule.finish() for tape, schedule in schedules.items()})


def _check_input(call: LayerCall, replayed: torch.Tensor, batch: Batch) -> None:
    if math.isfinite(call.input_norm) and not math.isclose(norm_of(replayed), call.input_norm, rel_tol=_NORM_TOLERANCE):
        raise CalibrantError(
            f"On {batch.record.origin}, the input of {call.layer!r} does not follow from PyTorch's operators alone: "
            "NumPy or an extension writes into a tensor. Register that code with torch.library, or give no data."
        )
