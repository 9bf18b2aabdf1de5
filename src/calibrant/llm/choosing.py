"""Chooses each tensor's type: the mix with the least estimated KL divergence that the size allows."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch

from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.algorithms.low_bit import estimated_error
from calibrant.core.algorithms.mixed_precision import (
    Choice,
    OptionTable,
    Precision,
    Unit,
    priced_within,
    widening_choices,
)
from calibrant.core.algorithms.row_feedback import RowFeedback, worthwhile_feedback
from calibrant.core.algorithms.validation import share_left_by_feedback
from calibrant.core.numerics.arrays import to_numpy
from calibrant.core.stats import GramStats
from calibrant.data import Batch
from calibrant.errors import CalibrantError
from calibrant.llm.checkpoint.model import CheckpointModel
from calibrant.llm.container import Container, InputRounding, MatrixRole, Slot
from calibrant.llm.request import TypeRequest
from calibrant.llm.sensitivity import MatrixSensitivity, sensitivities
from calibrant.llm.tensors import row_chunks
from calibrant.support.parallel import parallel_map

_DEFAULT_BITS = 4.5  # for each weight, scales included, where neither a size nor a type is given
_BITS_WITHOUT_GRADIENTS = 8
_ROUNDED_BY_GRADIENTS = (MatrixRole.EMBEDDING, MatrixRole.LINEAR)
_SAMPLED_EXPERT_MATRICES = 16  # of each shape in a layer; more take more time
_SAMPLED_TOKENS = 256  # for what the rounding of an input costs
_HEADROOM = 4  # other text may give an input this many times the largest that was seen
_RUINED = 1e30  # the error of a type under which the input would overflow
_WITHOUT_DATA = 4  # times the error of a solved matrix, which is one bit's worth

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
            slot = container.slots[name]
            matrix = slot.in_stored_order(model.device.tensor(container.float_rows(name)))
            of_weights = _errors(matrix, slot, open_types[name], sensitivity)
            of_inputs = _input_errors(matrix, slot, open_types[name], sensitivity)
            errors[name] = {
                key: stands_for[name] * (share_left * of_weights[key] + of_inputs[key]) for key in of_weights
            }

    for found in sensitivities(model, windows, {*narrow, *open_types}) if needs_sensitivities(requests) else ():
        sampled = _sampled([name for name in found if name in open_types], container, found)
        parallel_map(partial(weigh, found, sampled), list(found))
        for name in found.keys() & narrow:
            if container.slots[name].role is MatrixRole.EMBEDDING:
                sums = GramStats.of(found[name].inputs)
                embedding_hessian = GramStats(sums.count, to_numpy(sums.gram))
    errors |= _guessed_errors(container, requests, errors)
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

    Of a layer's experts that share a shape and a type, the few that matter most stand for all.
    """
    sampled = {}
    experts: dict[tuple[tuple[int, ...], str], dict[str, float]] = {}
    for name in names:
        slot = container.slots[name]
        if slot.role is MatrixRole.EXPERT:
            experts.setdefault((slot.shape, slot.fused), {})[name] = float(found[name].rows.sum())
        else:
            sampled[name] = 1.0
    for weights in experts.values():
        most = sorted(weights, key=weights.__getitem__)[-_SAMPLED_EXPERT_MATRICES:]
        sampled |= dict.fromkeys(most, sum(weights.values()) / (sum(weights[name] for name in most) or 1))
    return sampled


def types_within(container: Container, requests: Sequence[TypeRequest], errors: Errors, limit: int) -> dict[str, str]:
    """Sets a price on size, and then spends what that leaves over."""
    units = [_unit(request, errors) for request in requests]
    table = OptionTable({unit.name: unit for unit in units}, roundings=())
    choice = Choice(table, {unit.name: len(unit.precisions) - 1 for unit in units})

    def types_of(choice: Choice) -> dict[str, str]:
        return _types(requests, [choice.precision(unit.name).name for unit in units])

    # The header's size can depend on the types, so the room for tensors is settled by trying.
    while (excess := container.size(types_of(choice)) - limit) > 0:
        room = choice.size - excess
        *_, choice = widening_choices(priced_within(table, room), room)
    return types_of(choice)


def _errors(matrix: torch.Tensor, slot: Slot, types: Sequence[str], sensitivity: MatrixSensitivity) -> dict[str, float]:
    """Each type's error is that of plain rounding, times the share of it that error feedback leaves on this input.

    That counts all rows alike. A row's error grows with its size, which tells how to reweigh them.
    """
    energy = (slot.in_stored_order(sensitivity.inputs) ** 2).sum(dim=0)
    sizes = [to_numpy(matrix[rows].float() ** 2 @ energy) for rows in row_chunks(slot.shape)]
    row_sizes, shares = (each.astype(np.float64) for each in (np.concatenate(sizes), to_numpy(sensitivity.rows)))
    total = row_sizes.sum() * shares.sum()
    weight = share_left_by_feedback(sensitivity.inputs) * float(row_sizes @ shares / total) / 2 if total else 0.0
    hessian = Hessian.of_energy(to_numpy(energy))
    formats = {name: slot.options[name].format for name in types}
    return {name: weight * estimated_error(matrix, each, hessian) if each else 0.0 for name, each in formats.items()}


def _input_errors(
    matrix: torch.Tensor, slot: Slot, types: Sequence[str], sensitivity: MatrixSensitivity
) -> dict[str, float]:
    """What the runtime's rounding of the input adds under each type. No feedback lessens it.

    An error d in the input costs what one in the weights does, with W d in place of E x.
    """
    roundings = {name: slot.options[name].input_rounding for name in types}
    if sensitivity.largest_inputs is None or not any(roundings.values()):  # a table has no input
        return dict.fromkeys(types, 0.0)
    shares = sensitivity.rows / sensitivity.rows.sum().clamp(min=1e-30)
    column_costs = sum(shares[rows] @ matrix[rows].float() ** 2 for rows in row_chunks(slot.shape)) / 2
    largest = _HEADROOM * slot.in_stored_order(sensitivity.largest_inputs)
    # Rounding is relative, so it is tried on rows of size 1, which cannot overflow. Those that matter most are tried.
    sizes = sensitivity.inputs.norm(dim=1)
    tried = sizes.argsort(descending=True, stable=True)[:_SAMPLED_TOKENS]
    inputs = slot.in_stored_order(sensitivity.inputs[tried] / sizes[tried, None].clamp(min=1e-30))
    weights = sizes[tried] ** 2 * (sizes**2).sum() / (sizes[tried] ** 2).sum().clamp(min=1e-30)

    @cache
    def error(rounding: InputRounding | None) -> float:
        if rounding is None:
            return 0.0
        if not rounding(largest).isfinite().all():
            return _RUINED
        return float(weights @ (rounding(inputs) - inputs) ** 2 @ column_costs)

    return {name: error(rounding) for name, rounding in roundings.items()}


def _guessed_errors(container: Container, requests: Sequence[TypeRequest], errors: Errors) -> Errors:
    """For the matrices that the backward pass does not reach. Their weights are taken to matter as typical ones do."""

    def noise(slot: Slot, type_name: str) -> float:
        block_format = slot.options[type_name].format
        return math.prod(slot.shape) * 4.0**-block_format.bits_per_weight if block_format else 0.0

    smallest = {name: next(iter(by_type)) for name, by_type in errors.items()}
    costs = [errors[name][first] / noise(container.slots[name], first) for name, first in smallest.items()]
    cost = _WITHOUT_DATA * statistics.median(costs or [1.0])
    unweighed = [each for each in requests if each.is_open and not any(slot.name in errors for slot in each.slots)]
    return {
        slot.name: {name: cost * noise(slot, name) for name in each.types} for each in unweighed for slot in each.slots
    }


def _unit(request: TypeRequest, errors: Errors) -> Unit:
    """Of two types, the one that is no smaller and no more accurate is dropped."""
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
