"""Chooses each tensor's type: the mix with the least estimated KL divergence that the size allows."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.algorithms.low_bit import estimated_error
from calibrant.core.algorithms.mixed_precision import Choice, OptionTable, Precision, Unit, shrunk_to, widening_choices
from calibrant.core.algorithms.row_feedback import RowFeedback, worthwhile_feedback
from calibrant.core.algorithms.validation import share_left_by_feedback
from calibrant.core.numerics.arrays import to_numpy
from calibrant.core.stats import GramStats
from calibrant.data import Batch
from calibrant.errors import CalibrantError
from calibrant.llm.checkpoint.model import CheckpointModel
from calibrant.llm.container import Container, MatrixRole, Slot
from calibrant.llm.request import TypeRequest
from calibrant.llm.sensitivity import MatrixSensitivity, sensitivities
from calibrant.llm.tensors import row_chunks
from calibrant.support.parallel import parallel_map

_DEFAULT_BITS = 4.5  # for each weight, scales included, where neither a size nor a type is given
_BITS_WITHOUT_GRADIENTS = 8
_ROUNDED_BY_GRADIENTS = (MatrixRole.EMBEDDING, MatrixRole.LINEAR)
_SAMPLED_EXPERT_MATRICES = 16  # of each shape in a layer; more take more time

Errors = Mapping[str, Mapping[str, float]]
"""The estimated KL divergence, summed over the tokens, by tensor and type."""


@dataclass(frozen=True)
class Mix:
    types: Mapping[str, str]  # by tensor
    embedding_hessian: GramStats | None  # what the embedding is rounded for; the walk cannot tell, as it comes first


def size_limit(container: Container, requests: Sequence[TypeRequest], max_bytes: int | None) -> int:
    """The most bytes that the file may have. A size that no mix reaches is refused."""
    smallest = container.size(_types(requests, [request.types[0] for request in requests]))
    if max_bytes is None:
        open_slots = [slot for request in requests if request.is_open for slot in request.slots]
        wanted = sum(math.prod(slot.shape) for slot in open_slots) * _DEFAULT_BITS / 8
        least = sum(request.size(request.types[0]) for request in requests if request.is_open)
        return smallest + max(int(wanted) - least, 0)
    if smallest > max_bytes:
        freed = "" if all(request.is_open for request in requests) else ", or leave out --weights and --exclude"
        raise CalibrantError(
            f"With these settings the smallest file has {smallest:,} bytes, more than the {max_bytes:,} allowed. "
            f"Give a larger --max-size{freed}."
        )
    return max_bytes


def choose_mix(
    model: CheckpointModel,
    container: Container,
    requests: Sequence[TypeRequest],
    windows: Sequence[Batch],
    limit: int,
    keep: Callable[[str, RowFeedback], None],
) -> Mix:
    """The same backward pass tells where feedback between rows pays. `keep` gets that, with the matrix's name."""
    open_types = {slot.name: request.types for request in requests if request.is_open for slot in request.slots}
    narrow = _narrow(requests)
    errors: dict[str, Mapping[str, float]] = {}
    embedding_hessian = None

    def weigh(found: Mapping[str, MatrixSensitivity], stands_for: Mapping[str, float], name: str) -> None:
        sensitivity = found[name]
        share_left = 1.0
        if name in narrow and sensitivity.gradients is not None:
            feedback, share_left = worthwhile_feedback(sensitivity.gradients)
            if feedback:
                keep(name, feedback)
        if name in stands_for:
            by_type = _errors(model, container.slots[name], open_types[name], sensitivity)
            errors[name] = {type_name: stands_for[name] * share_left * each for type_name, each in by_type.items()}

    for found in sensitivities(model, windows, {*narrow, *open_types}) if needs_sensitivities(requests) else ():
        sampled = _sampled([name for name in found if name in open_types], container, found)
        parallel_map(partial(weigh, found, sampled), list(found))
        for name in found.keys() & narrow:
            if container.slots[name].role is MatrixRole.EMBEDDING:
                sums = GramStats.of(found[name].inputs)
                embedding_hessian = GramStats(sums.count, to_numpy(sums.gram))
    return Mix(types_within(container, requests, errors, limit), embedding_hessian)


def needs_sensitivities(requests: Sequence[TypeRequest]) -> bool:
    return any(request.is_open for request in requests) or bool(_narrow(requests))


def _narrow(requests: Sequence[TypeRequest]) -> set[str]:
    """The embedding and the linear layers, if they may get so few bits that their gradients are worth a pass."""
    slots = [(slot, each.types[0]) for each in requests for slot in each.slots if slot.role in _ROUNDED_BY_GRADIENTS]
    formats = {slot.name: slot.options[smallest].format for slot, smallest in slots}
    return {name for name, each in formats.items() if each and each.bits_per_weight < _BITS_WITHOUT_GRADIENTS}


def _sampled(names: Sequence[str], container: Container, found: Mapping[str, MatrixSensitivity]) -> dict[str, float]:
    """The matrices whose errors are worked out, each with how many times its own error it stands for.

    A layer's experts of one shape share a type, so the few that matter most stand for all of them.
    """
    sampled = {}
    experts: dict[tuple[int, ...], dict[str, float]] = {}
    for name in names:
        slot = container.slots[name]
        if slot.role is MatrixRole.EXPERT:
            experts.setdefault(slot.shape, {})[name] = float(found[name].rows.sum())
        else:
            sampled[name] = 1.0
    for weights in experts.values():
        most = sorted(weights, key=weights.__getitem__)[-_SAMPLED_EXPERT_MATRICES:]
        sampled |= dict.fromkeys(most, sum(weights.values()) / (sum(weights[name] for name in most) or 1))
    return sampled


def types_within(container: Container, requests: Sequence[TypeRequest], errors: Errors, limit: int) -> dict[str, str]:
    """Narrows from the widest types, and then spends what the last step left over."""
    units = [_unit(request, errors) for request in requests]
    table = OptionTable({unit.name: unit for unit in units}, roundings=())
    choice = Choice(table, {unit.name: len(unit.precisions) - 1 for unit in units})

    def types_of(choice: Choice) -> dict[str, str]:
        return _types(requests, [choice.precision(unit.name).name for unit in units])

    # The header's size can depend on the types, so the room for tensors is settled by trying.
    while (excess := container.size(types_of(choice)) - limit) > 0:
        room = choice.size - excess
        *_, choice = widening_choices(shrunk_to(choice, room), room)
    return types_of(choice)


def _errors(
    model: CheckpointModel, slot: Slot, types: Sequence[str], sensitivity: MatrixSensitivity
) -> dict[str, float]:
    """Each type's error is that of plain rounding, times the share of it that error feedback leaves on this input.

    That counts all rows alike. A row's error grows with its size, which tells how to reweigh them.
    """
    matrix = model.device.tensor(model.files.read(slot.name))
    energy = (sensitivity.inputs**2).sum(dim=0)
    sizes = [to_numpy(matrix[rows].float() ** 2 @ energy) for rows in row_chunks(slot.shape)]
    row_sizes, shares = (each.astype(np.float64) for each in (np.concatenate(sizes), to_numpy(sensitivity.rows)))
    total = row_sizes.sum() * shares.sum()
    weight = share_left_by_feedback(sensitivity.inputs) * float(row_sizes @ shares / total) / 2 if total else 0.0
    hessian = Hessian.of_energy(to_numpy(energy))
    formats = {name: slot.options[name].format for name in types}
    return {name: weight * estimated_error(matrix, each, hessian) if each else 0.0 for name, each in formats.items()}


def _unit(request: TypeRequest, errors: Errors) -> Unit:
    """Of two types, the one that is no smaller and no more accurate is dropped. What no text reaches has no error."""
    known = [errors[slot.name] for slot in request.slots if slot.name in errors]
    options = [Precision(name, {}, sum(each[name] for each in known), request.size(name)) for name in request.types]
    useful: list[Precision] = []
    for option in sorted(options, key=lambda option: (option.size, option.error)):
        if not useful or option.error < useful[-1].error:
            useful.append(option)
    names = tuple(slot.name for slot in request.slots)
    return Unit(names[0], names, tuple(useful), start=0)


def _types(requests: Sequence[TypeRequest], chosen: Sequence[str]) -> dict[str, str]:
    return {slot.name: name for request, name in zip(requests, chosen, strict=True) for slot in request.slots}
