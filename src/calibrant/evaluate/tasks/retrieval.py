"""Retrieval across two kinds of thing: queries find passages, or photos and texts find each other.

The agreement is the share of each query's nearest candidates that stay so. As for embeddings, it is at most the mean
cosine between the two models' vectors. The metric is how often a query finds its own partner first. Where the labels
grade the pairs, it is the share of two pairs that their similarities put in the right order.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calibrant.data import Feed, Sample, Side
from calibrant.evaluate.intervals import Sampling, lowest, ratio
from calibrant.evaluate.tasks import embedding
from calibrant.evaluate.tasks.embedding import Embedding, cosines, neighbour_count, unit_vectors
from calibrant.evaluate.tasks.labels import LabelMismatch, numbers
from calibrant.evaluate.tasks.ranking import concordance
from calibrant.evaluate.tasks.signature import Signature
from calibrant.evaluate.tasks.task import Agreement, Change, Metric, Outputs, Task

_PHOTO, _TEXT = "image_embeds", "text_embeds"
_SEARCHES = {Side.QUERY: Side.PASSAGE, _PHOTO: _TEXT, _TEXT: _PHOTO}  # what each kind looks for


class Vector(NamedTuple):
    kind: str
    content: Hashable  # equal for copies, such as a passage that answers several queries
    pair: Hashable
    before: np.ndarray  # from the float model
    after: np.ndarray


class _Query(NamedTuple):
    """A vector that searches, with the similarities of its candidates under both models."""

    sample: int
    before: np.ndarray
    after: np.ndarray
    partner: int | None  # the candidate of its own pair, if that is among the samples
    partners: frozenset[int]  # those of all its copies, any of which is a right answer


Record = Sequence[Vector]


@dataclass(frozen=True, eq=False)
class Retrieval(Task):
    name = "retrieval"
    noticeable_below = Embedding.noticeable_below
    overrules_sqnr = False

    texts: Embedding | None = None  # for queries and passages; None for photos and texts

    def compare(self, want: Outputs, got: Outputs, feed: Feed, samples: Sequence[Sample]) -> list[Record]:
        if self.texts:
            pairs = self.texts.compare(want, got, feed, samples)
            return [
                [Vector(str(sample.side), sample.text, sample.pair, *pair)]
                for sample, pair in zip(samples, pairs, strict=True)
            ]
        return [[_of_row(kind, row, sample, want, got) for kind in self.outputs] for row, sample in enumerate(samples)]

    def agreement(self, records: Sequence[Record], sampling: Sampling) -> Agreement:
        answered = np.array([all(vector.before.any() for vector in record) for record in records])
        if not answered.any():
            return Agreement("cosine", None)
        lost = np.array([1 - _least_cosine(record) for record in records]) * answered
        cosine = sampling.loss(lost, answered).mapped(lambda share: max(1 - share, 0))
        kept, counted = np.zeros((2, len(records)))
        most = 0
        for query in _queries(records):
            count = neighbour_count(len(query.before))
            kept[query.sample] += len(np.intersect1d(_best(query.before, count), _best(query.after, count)))
            counted[query.sample] += count
            most = max(most, count)
        share = sampling.share(kept * answered, counted * answered)
        if share is None:
            return Agreement("cosine", cosine)
        found = "passages" if self.texts else "texts and photos"
        note = f"of the {most} nearest; mean cosine {cosine.value:.5f}"
        return Agreement(f"nearest {found} kept", lowest([share, cosine]), note)

    def metric(self, records: Sequence[Record], samples: Sequence[Sample], sampling: Sampling) -> Metric:
        grades = np.concatenate([numbers(sample, 1) for sample in samples])
        if np.ptp(grades):
            return _order_of_pairs(records, grades)
        before, after, counted = np.zeros((3, len(records)))
        chances = []
        for query in _queries(records):
            if query.partner is not None:
                before[query.sample] += query.before.argmax() in query.partners
                after[query.sample] += query.after.argmax() in query.partners
                counted[query.sample] += 1
                chances.append(len(query.partners) / len(query.before))
        if not chances:
            raise LabelMismatch("no query has its own passage among the samples")
        trials, chance = int(counted.sum()), float(np.mean(chances))
        return Metric("recall at 1", ratio(before, counted), ratio(after, counted), trials=trials, chance=chance)

    def changes(self, records: Sequence[Record]) -> list[Change]:
        return [Change(1 - cosine, f"cosine {cosine:.5f}") for cosine in map(_least_cosine, records)]

    def error_weights(self, outputs: Outputs, feed: Feed) -> dict[str, np.ndarray]:
        """The scores of each photo with each text follow from the vectors."""
        return super().error_weights({name: outputs[name] for name in self.outputs}, feed)


def _of_row(kind: str, row: int, sample: Sample, want: Outputs, got: Outputs) -> Vector:
    before, after = unit_vectors(np.stack([want[kind][row], got[kind][row]]))
    content = sample.image if kind == _PHOTO else sample.text
    return Vector(kind, content or before.tobytes(), sample.name, before, after)


def _least_cosine(record: Record) -> float:
    return float(cosines(np.array([each.before for each in record]), np.array([each.after for each in record])).min())


def _best(similarities: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-similarities, kind="stable")[:count]


def _queries(records: Sequence[Record]) -> Iterator[_Query]:
    vectors = [(sample, vector) for sample, record in enumerate(records) for vector in record]
    for kind, sought in _SEARCHES.items():
        candidates = {vector.content: vector for _, vector in vectors if vector.kind == sought}
        if not candidates:
            continue
        places = {content: place for place, content in enumerate(candidates)}
        partner_of = {vector.pair: places[vector.content] for _, vector in vectors if vector.kind == sought}
        searching = [(sample, vector) for sample, vector in vectors if vector.kind == kind]
        partners: dict[Hashable, set[int]] = {vector.content: set() for _, vector in searching}
        for _, vector in searching:
            if vector.pair in partner_of:
                partners[vector.content].add(partner_of[vector.pair])
        before = np.array([vector.before for vector in candidates.values()])
        after = np.array([vector.after for vector in candidates.values()])
        for sample, vector in searching:
            right = frozenset(partners[vector.content])
            yield _Query(sample, before @ vector.before, after @ vector.after, partner_of.get(vector.pair), right)


def _order_of_pairs(records: Sequence[Record], grades: np.ndarray) -> Metric:
    """Each pair counts once, at its query. The other samples keep NaN, and so are in no order."""
    truth, before, after = np.full((3, len(records)), np.nan)
    for query in _queries(records):
        if query.partner is not None:
            truth[query.sample] = grades[query.sample]
            before[query.sample] = query.before[query.partner]
            after[query.sample] = query.after[query.partner]
    return Metric("pairwise accuracy", concordance(truth, before), concordance(truth, after), chance=0.5)


def find(signature: Signature, named: bool) -> Retrieval | None:
    vectors = {output.name for output in signature.per_sample if output.is_float and len(output.shape) == 2}
    if {_PHOTO, _TEXT} <= vectors:
        return Retrieval((_PHOTO, _TEXT))
    texts = embedding.find(signature, named) if signature.has_queries else None
    return Retrieval(texts.outputs, texts) if texts else None
