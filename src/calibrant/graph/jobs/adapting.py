"""Decides how a model is changed for its target: which rewrites it gets, and which sizes its inputs are fixed to."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from calibrant.core.network.adaptation import Adaptation
from calibrant.data import Data, InputSpec, batches
from calibrant.data.sources import can_be_read_again, forked
from calibrant.errors import CalibrantWarning, warn
from calibrant.graph.planning.target import Target

# Looking at more costs the time to decode them and, for a stream, the memory to keep them until they are observed.
_INSPECTED_BATCHES = 16

Shapes = dict[str, tuple[int, ...]]


class Adapted(NamedTuple):
    """Looking at a stream uses it up, so the data here takes the place of that which was given."""

    adaptation: Adaptation
    data: Data | None
    evaluation: Data | None


class _Seen(NamedTuple):
    """What one batch tells of the inputs' sizes."""

    shapes: Shapes
    samples: int
    is_text: bool
    is_images: bool


def adaptation_for(target: Target, specs: Sequence[InputSpec], data: Data | None, evaluation: Data | None) -> Adapted:
    """Free sizes are fixed if the target needs that, and one size serves all of the data."""
    free = [spec for spec in specs if _has_free_sizes(spec)]
    first = data or evaluation
    if not (target.needs_fixed_shapes and free and first):
        return Adapted(Adaptation(target.rewrites), data, evaluation)

    data, seen_in_data = _inspect(data, specs)
    evaluation, seen_in_evaluation = _inspect(evaluation, specs)
    seen = [*seen_in_data, *seen_in_evaluation]
    batch_size = _batch_size(first, seen_in_data or seen_in_evaluation)
    shapes = {}
    for spec in free:
        shape = _fixed_shape(spec, seen, batch_size, first.max_length)
        if shape is None:  # the target's check then says which inputs are free
            return Adapted(Adaptation(target.rewrites), data, evaluation)
        shapes[spec.name] = shape
    listed = ", ".join(f"{name!r} to {shape}" for name, shape in shapes.items())
    warn(
        f"{target.name} takes no free sizes, so the data has fixed {listed}. "
        "For others, give --batch-size, --max-length or --image-size."
    )
    return Adapted(Adaptation(target.rewrites, shapes), data, evaluation)


def with_fixed_sizes(specs: Sequence[InputSpec], of_quantized: Sequence[InputSpec]) -> list[InputSpec]:
    """A float model's inputs, with the sizes that its quantized form has fixed, so that a batch fits both."""
    fixed = {spec.name: spec.shape for spec in of_quantized if not _has_free_sizes(spec)}
    return [replace(spec, shape=fixed.get(spec.name, spec.shape)) if _has_free_sizes(spec) else spec for spec in specs]


def _has_free_sizes(spec: InputSpec) -> bool:
    return spec.shape is None or not all(isinstance(size, int) for size in spec.shape)


def _inspect(data: Data | None, specs: Sequence[InputSpec]) -> tuple[Data | None, list[_Seen]]:
    """The data, still unread, and what its first batches hold. Texts are all looked at, to find the longest."""
    if data is None:
        return None, []
    data, copy = forked(data)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CalibrantWarning)  # they come again when the data is read in earnest
        stream = _sizes(copy, specs)
        seen = list(islice(stream, _INSPECTED_BATCHES))
        if seen[0].is_text and can_be_read_again(copy):
            seen += stream
    return data, seen


def _sizes(data: Data, specs: Sequence[InputSpec]) -> Iterator[_Seen]:
    for batch in batches(data, specs):
        yield _Seen(
            shapes={name: array.shape for name, array in batch.feed.items()},
            samples=batch.record.samples,
            is_text=any(sample.text is not None for sample in batch.samples),
            is_images=any(sample.image is not None for sample in batch.samples),
        )


def _batch_size(data: Data, seen: Sequence[_Seen]) -> int | None:
    """Texts and photos come one at a time, as on a device. Arrays keep their batches; the last may be short."""
    if data.batch_size:
        return data.batch_size
    if seen[0].is_text or seen[0].is_images:
        return 1
    size = seen[0].samples
    is_regular = all(batch.samples == size for batch in seen[:-1]) and seen[-1].samples <= size
    return size if is_regular else None


def _fixed_shape(
    spec: InputSpec, seen: Sequence[_Seen], batch_size: int | None, max_length: int | None
) -> tuple[int, ...] | None:
    """None if the batches disagree on a size that the reader cannot pad, or if one is empty, as a new cache is."""
    shapes = [batch.shapes[spec.name] for batch in seen]
    if len({len(shape) for shape in shapes}) > 1:
        return None
    fixed = []
    for axis, sizes in enumerate(zip(*shapes, strict=True)):
        if spec.fixed(axis):
            size = spec.fixed(axis)
        elif axis == 0 and sizes == tuple(batch.samples for batch in seen):
            size = batch_size
        elif axis == 1 and all(batch.is_text for batch in seen):
            size = max_length or max(sizes)
        else:
            size = sizes[0] if len(set(sizes)) == 1 else None
        if not size:
            return None
        fixed.append(size)
    return tuple(fixed)
