"""What the tasks share that choose a class at many places of a sample: at each token, or at each pixel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.data import Sample
from calibrant.evaluate.intervals import Estimate, Sampling
from calibrant.evaluate.tasks.labels import LabelMismatch, wrong_kind
from calibrant.evaluate.tasks.margins import Contenders, expected_flips
from calibrant.evaluate.tasks.scores import NO_CLASS
from calibrant.evaluate.tasks.task import Agreement, Change

_IGNORED = 255  # in a label map, as are negative numbers


@dataclass(frozen=True)
class MapAgreement:
    """How the classes of two models compare over one sample."""

    places: int
    kept: int
    foreground: int  # the places where either model chooses another class than the float model's commonest
    foreground_kept: int


def compare_maps(before: np.ndarray, after: np.ndarray) -> MapAgreement:
    answered = before != NO_CLASS
    before = before[answered]
    after = after[answered]
    if not before.size:
        return MapAgreement(0, 0, 0, 0)
    classes, counts = np.unique(before, return_counts=True)
    background = classes[counts.argmax()]
    foreground = (before != background) | (after != background)
    kept = before == after
    return MapAgreement(before.size, int(kept.sum()), int(foreground.sum()), int(kept[foreground].sum()))


def map_agreement(
    records: Sequence[MapAgreement], place: str, sampling: Sampling, contenders: Sequence[Contenders] = ()
) -> Agreement:
    """The share of places that keep their class. Since most are often background, the others are counted apart too."""

    def share(kept: Sequence[int], counted: Sequence[int]) -> Estimate | None:
        return sampling.share(kept, counted, expected_flips(contenders, counted, sampling) if contenders else None)

    overall = share([record.kept for record in records], [record.places for record in records])
    foreground = share([record.foreground_kept for record in records], [record.foreground for record in records])
    others = {"outside the commonest class": foreground} if foreground else {}
    return Agreement(f"{place} agreement", overall, others=others, is_telling=foreground is not None)


def map_change(record: MapAgreement, place: str) -> Change:
    changed = record.places - record.kept
    return Change(changed / max(record.places, 1), f"{changed} of {record.places} {place}s changed")


def label_map(sample: Sample, shape: tuple[int, ...], count: int | None) -> np.ndarray:
    """A sample's class at each place, with `NO_CLASS` where it has none."""
    labels = sample.label
    holds_classes = isinstance(labels, np.ndarray) and labels.dtype.kind in "iub"
    if not holds_classes or labels.squeeze().shape != tuple(size for size in shape if size != 1):
        raise wrong_kind(sample, f"class numbers of shape {shape}")
    labels = labels.reshape(shape).astype(np.int64)
    labels[labels < 0] = NO_CLASS
    if count is not None and count <= _IGNORED:
        labels[labels == _IGNORED] = NO_CLASS
    if count is not None and labels.max() >= count:
        raise LabelMismatch(f"{sample.name} has the class {labels.max()}, and the model has {count}, counted from 0")
    return labels
