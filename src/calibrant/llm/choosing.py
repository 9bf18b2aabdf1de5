"""Chooses each tensor's type: the mix with the least estimated KL divergence that the size allows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.algorithms.low_bit import estimated_error
from calibrant.core.algorithms.mixed_precision import Choice, OptionTable, Precision, Unit, shrunk_to, widening_choices
from calibrant.core.stats import GramStats, as_float32
from calibrant.data import Batch
from calibrant.errors import CalibrantError
from calibrant.llm.checkpoint.model import CheckpointModel
from calibrant.llm.container import Container, MatrixRole, Slot
from calibrant.llm.request import TypeRequest
from calibrant.llm.sensitivity import MatrixSensitivity, sensitivities

_DEFAULT_BITS = 4.5  # for each weight, scales included, where neither a size nor a type is given

Errors = Mapping[str, Mapping[str, float]]
"""The estimated KL divergence for each token, by tensor and type."""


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
    model: CheckpointModel, container: Container, requests: Sequence[TypeRequest], windows: Sequence[Batch], limit: int
) -> Mix:
    open_types = {slot.name: request.types for request in requests if request.is_open for slot in request.slots}
    rounded = [slot for request in requests if request.types[0] != container.float_type for slot in request.slots]
    embedding = {slot.name for slot in rounded if slot.role is MatrixRole.EMBEDDING}
    errors: dict[str, Mapping[str, float]] = {}
    embedding_hessian = None
    if names := embedding | set(open_types):
        for name, sensitivity in sensitivities(model, windows, names):
            if name in embedding:
                embedding_hessian = sensitivity.hessian
            if name in open_types:
                errors[name] = _errors(model, container.slots[name], open_types[name], sensitivity)
    return Mix(types_within(container, requests, errors, limit), embedding_hessian)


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
    """The solver's error counts all rows alike. A row's error grows with its size, which tells how to reweigh them."""
    matrix = as_float32(model.files.read(slot.name))
    hessian = Hessian(sensitivity.hessian)
    row_sizes = np.einsum("ij,ij,j->i", matrix, matrix, np.diag(sensitivity.hessian.gram)).astype(np.float64)
    total = row_sizes.sum() * sensitivity.rows.sum(dtype=np.float64)
    weight = float(row_sizes @ sensitivity.rows / total) / 2 if total else 0.0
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
