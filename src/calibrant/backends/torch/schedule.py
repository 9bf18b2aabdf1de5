"""Decides which steps of a tape each section of the walk runs, and which values stay live after it.

A value is *settled* once every layer that it depends on is solved: it is computed once, and kept until its last
consumer is settled too. Only the later calls of a shared layer depend on unsolved layers, and are computed again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from calibrant.backends.torch.tape import LayerCall, OperatorCall, Ref, Residual, Tape


@dataclass(frozen=True)
class SectionSteps:
    """What one section does for one batch."""

    steps: Sequence[OperatorCall | LayerCall]
    calls: Sequence[LayerCall]  # of the first layer of the group that follows
    residual: Residual | None
    added: frozenset[str]  # the values that it makes and that stay live
    outputs: Mapping[str, Ref] = field(default_factory=dict)  # of the tape, if the section ends with them


class Schedule:
    """Goes through one tape, group by group."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._producer = {value: step for step in tape.steps for value in step.writes if value not in tape.constants}
        self._position = {step: position for position, step in enumerate(tape.steps)}
        self._waiting_consumers = Counter(value for step in tape.steps for value in step.reads)
        self._waiting_consumers.update(output.value for output in tape.outputs.values())
        self._waiting_calls = Counter(call.layer for call in tape.calls())
        self._settled: set[OperatorCall | LayerCall] = set()
        self.live: set[str] = set()

    def needs_weight(self, layer: str) -> bool:
        return self._waiting_calls[layer] > 0

    def advance_to(self, layer: str, solved: Collection[str]) -> SectionSteps:
        """The steps up to the input of each call of a layer, when these other layers are solved."""
        calls = [call for call in self.tape.calls() if call.layer == layer]
        wanted = [value for call in calls for value in call.reads]
        residual = self.tape.residuals.get(layer) if len(calls) == 1 else None
        if residual and self._is_gone(residual.tensor.value):
            residual = None
        if residual:
            wanted.append(residual.tensor.value)

        steps = self._steps_for(wanted)
        made: set[str] = set()
        for step in steps:
            is_solved = not isinstance(step, LayerCall) or step.layer in solved
            if is_solved and all(self._is_settled(value) for value in step.reads):
                self._settle(step)
                made.update(value for value in step.writes if value in self._producer)
        self.live = {value for value in self.live | made if self._waiting_consumers[value] > 0}
        return SectionSteps(steps, calls, residual, frozenset(made & self.live))

    def finish(self) -> SectionSteps:
        """The steps that are left up to the tape's outputs, once all layers are solved."""
        steps = self._steps_for(output.value for output in self.tape.outputs.values())
        return SectionSteps(steps, (), None, frozenset(), self.tape.outputs)

    def _steps_for(self, values: Iterable[str]) -> list[OperatorCall | LayerCall]:
        steps = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            if not self._is_settled(value) and (step := self._producer[value]) not in steps:
                steps.add(step)
                pending += step.reads
        return sorted(steps, key=self._position.__getitem__)

    def _settle(self, step: OperatorCall | LayerCall) -> None:
        self._settled.add(step)
        self._waiting_consumers.subtract(step.reads)
        if isinstance(step, LayerCall):
            self._waiting_calls[step.layer] -= 1

    def _is_settled(self, value: str) -> bool:
        return value not in self._producer or self._producer[value] in self._settled

    def _is_gone(self, value: str) -> bool:
        return value in self._producer and self._is_settled(value) and value not in self.live


def groups_in_order(tapes: Sequence[Tape]) -> list[list[str]]:
    """The layers that some tape calls, in running order. Those that read the same tensors form a group."""
    order: list[str] = []
    inputs: dict[str, list[Ref]] = {}
    for tape in tapes:
        previous = None
        for call in tape.calls():
            if call.layer not in inputs:  # a layer that earlier batches never reached goes where this one reached it
                order.insert(0 if previous is None else order.index(previous) + 1, call.layer)
            inputs.setdefault(call.layer, []).extend([call.input, *call.routing])
            previous = call.layer
    groups: dict[tuple[Ref, ...], list[str]] = {}
    for layer in order:
        groups.setdefault(tuple(inputs[layer]), []).append(layer)
    return list(groups.values())


def last_uses(planned: SectionSteps) -> Mapping[OperatorCall | LayerCall, list[str]]:
    """For each step of a section, the values that can be freed after it."""
    last_step = {value: step for step in planned.steps for value in (*step.reads, *step.writes)}
    still_needed = planned.added | {value for call in planned.calls for value in call.reads}
    still_needed |= {output.value for output in planned.outputs.values()}
    still_needed |= {planned.residual.tensor.value} if planned.residual else set()
    freed: dict[OperatorCall | LayerCall, list[str]] = {step: [] for step in planned.steps}
    for value, step in last_step.items():
        if value not in still_needed:
            freed[step].append(value)
    return freed
