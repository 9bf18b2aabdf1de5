"""How far each output is from the float model's, whatever the task: for each sample, and over all of them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant.data import Feed
from calibrant.data.spec import batch_rows
from calibrant.evaluate.distributions import DistributionError, Distributions
from calibrant.evaluate.division import Division, divide, with_columns
from calibrant.evaluate.intervals import Estimate, Sampling, lowest
from calibrant.evaluate.metrics import ENDLESS, OutputComparison, in_decibels
from calibrant.evaluate.parts import Part, PartSums, cosine
from calibrant.evaluate.tasks import Task
from calibrant.evaluate.tasks.detection import Detection
from calibrant.evaluate.tasks.generic import SampleError
from calibrant.evaluate.tasks.language import LanguageModelling, Perplexities
from calibrant.evaluate.tasks.parts import PartLayout, padding_of, without_padding
from calibrant.evaluate.tasks.scores import are_probabilities
from calibrant.evaluate.tasks.signature import Output, is_cache
from calibrant.evaluate.tasks.texts import TextTask

_ROUNDERS = ("Clip", "Round", "Floor", "Ceil", "Mul")  # before a Cast to a small integer, as for an image
_SHARED_OFFSET = 0.9  # of the logits' energy; if their means over the classes hold more, those are left out


@dataclass(frozen=True, eq=False)
class OutputRule:
    """How one output is compared."""

    name: str
    division: Division | None  # None for labels, indices and text, which are either equal or not
    holds_scores: bool = False
    is_list: bool = False  # its items are put in the float model's order first


def rule_for_logits(name: str, vocabulary: int) -> OutputRule:
    """For the logits of the next token, as (texts, tokens, vocabulary)."""
    layout = with_columns(PartLayout(), 2, (1, 1, vocabulary))
    return OutputRule(name, Division(layout, decoded=np.ones(1, bool), centres_rows=True), True)


def output_rule(output: Output, task: Task, examples: Sequence[tuple[Any, Feed]], list_axis: int | None) -> OutputRule:
    """From what the float model gave for a few batches, and their inputs."""
    name = output.name
    if is_cache(name) and output.is_float:
        return OutputRule(name, Division())
    is_quantity = output.is_integer and output.example.itemsize <= 2 and output.producer in _ROUNDERS
    if not (output.is_float or is_quantity):
        return OutputRule(name, None, is_list=list_axis is not None)

    arrays = [without_padding(np.atleast_1d(as_array(value)), feed) for value, feed in examples]
    is_decoded = name in task.outputs
    is_batched = len(arrays[0]) == batch_rows(examples[0][1])
    branches = {axis: numbers for axis, numbers in output.branches.items() if axis or not is_batched}
    division = divide(arrays, branches, task.columns(name, arrays[0].shape), is_decoded, list_axis)
    predicts_tokens = is_decoded and isinstance(task, LanguageModelling)
    # Scores of anchors are no distribution over them.
    scores_anchors = is_decoded and isinstance(task, Detection) and arrays[0].shape[-1] == 1
    lists_boxes = name in task.listed_outputs or scores_anchors
    is_joined = division.layout.parts > 1 and not output.holds_scores
    holds_scores = predicts_tokens or (output.may_hold_scores and not lists_boxes and not is_joined)
    if holds_scores and is_decoded and _has_shared_offset(arrays[0], division.layout, task):
        layout = with_columns(PartLayout(division.layout.mask_limit), arrays[0].ndim - 1, arrays[0].shape)
        division = Division(layout, decoded=np.ones(1, bool), centres_rows=True)
    return OutputRule(name, division, holds_scores, is_list=list_axis is not None)


def _has_shared_offset(scores: np.ndarray, layout: PartLayout, task: Task) -> bool:
    """Whether these are logits for a softmax, whose signal would be inflated by what the softmax takes no notice of."""
    if isinstance(task, Detection) or scores.ndim not in (2, 3) or scores.shape[-1] < 2:
        return False
    if not task.overrules_sqnr or are_probabilities(np.nan_to_num(scores.reshape(-1, scores.shape[-1])[:1])):
        return False
    if isinstance(task, LanguageModelling | TextTask):
        return True
    real = np.ma.masked_array(scores.astype(np.float64), ~layout.is_real(scores))
    return bool(np.square(real.mean(axis=-1)).sum() > _SHARED_OFFSET * np.square(real).mean(axis=-1).sum())


@dataclass(frozen=True, eq=False)
class OutputEvidence:
    """All that was measured of one output.

    Attributes:
        figures: What is shown of it.
        parts: Those of a float output.
        equal: For integers and text, the share that is equal.
        distributions: For logits and probabilities.
        perplexities: For a language model's logits.
        is_list: It was compared as a set.
        is_noisy: The float model draws random numbers, and its own runs differ about as much.
    """

    figures: OutputComparison
    parts: Sequence[Part] = ()
    equal: Estimate | None = None
    distributions: Distributions | None = None
    perplexities: Perplexities | None = None
    is_list: bool = False
    is_noisy: bool = False

    @property
    def name(self) -> str:
        return self.figures.name


def with_perplexities(evidence: OutputEvidence, perplexities: Perplexities) -> OutputEvidence:
    after = perplexities.of_quantized
    figures = replace(
        evidence.figures,
        float_perplexity=perplexities.of_float,
        quantized_perplexity=after.value,
        perplexity_interval=after.interval,
    )
    return replace(evidence, figures=figures, perplexities=perplexities)


class OutputError:
    """One output's error, batch by batch."""

    def __init__(self, rule: OutputRule) -> None:
        self._rule = rule
        self._parts = rule.division.parts if rule.division else 0
        self._sums = PartSums(rule.division) if rule.division else None
        self._distribution = DistributionError()
        self._by_batch: list[SampleError] = []
        self._is_by_sample = True  # else some sums are known only for a whole batch

    def add(self, reference: Any, actual: Any, feed: Feed, samples: int, weights: np.ndarray | None = None) -> None:
        """`samples` is the number of rows that do not just fill the batch. `weights` are those of a list's items."""
        want = np.atleast_1d(as_array(reference))
        got = np.atleast_1d(as_array(actual))
        is_batched = len(want) == len(got) == batch_rows(feed)
        if want.shape != got.shape:
            error = self._of_another_shape()
        elif self._sums is None:
            error = _of_entries(want, got, weights, samples if is_batched else None)
        else:
            error = self._add_values(self._sums, want, got, weights, feed, samples if is_batched else None)
        self._is_by_sample &= len(error.signal) == samples
        self._by_batch.append(_spread(error, samples))

    def by_sample(self) -> SampleError:
        """The sums of all samples so far, in arrays whose first axis goes over them."""
        names = ("signal", "noise", "entries", "unequal", "has_another_shape")
        return SampleError(*(np.concatenate([getattr(each, name) for each in self._by_batch]) for name in names))

    def result(self, sampling: Sampling) -> OutputEvidence:
        sampling = sampling if self._is_by_sample else sampling.by_batch
        errors = self.by_sample()
        mismatched = sum(bool(error.has_another_shape.any()) for error in self._by_batch)
        figures = OutputComparison(self._rule.name, mismatched_batches=mismatched)
        if self._sums is None:
            equal = sampling.share((errors.entries - errors.unequal)[:, 0], errors.entries[:, 0])
            if equal:
                figures = replace(figures, top1_agreement=equal.value, top1_interval=equal.interval)
            return OutputEvidence(figures, equal=equal, is_list=self._rule.is_list)
        sums = self._sums
        if not sums.real:
            return OutputEvidence(replace(figures, undefined_share=1.0 if sums.undefined else 0.0))

        parts = sums.parts(errors.signal, errors.noise, sampling)
        sqnr = lowest([part.error.mapped(in_decibels) for part in parts] or [Estimate(0, (0, 0)).mapped(in_decibels)])
        distributions = self._distribution.result(sampling)
        figures = replace(
            distributions.added_to(figures) if distributions else figures,
            sqnr_db=sqnr.value,
            sqnr_interval=sqnr.interval,
            cosine=cosine(float(errors.signal.sum()), sums.energy, float(errors.noise.sum())),
            worst_part=max(parts, key=lambda part: part.error.value).name if parts else "",
            telling_samples=min((part.telling_samples for part in parts if part.telling_samples), default=None),
            undefined_share=sums.undefined / sums.values,
        )
        return OutputEvidence(figures, parts, distributions=distributions, is_list=self._rule.is_list)

    def _of_another_shape(self) -> SampleError:
        values = np.zeros((1, self._parts))
        entries = np.zeros((1, 0 if self._sums else 1))
        return SampleError(values, values, entries, entries, np.ones(1, bool))

    def _add_values(
        self,
        sums: PartSums,
        want: np.ndarray,
        got: np.ndarray,
        weights: np.ndarray | None,
        feed: Feed,
        rows: int | None,
    ) -> SampleError:
        """`rows` is None if the first axis does not go over the samples."""
        signal = noise = np.zeros((1, self._parts))
        if want.size:
            if self._rule.holds_scores:
                self._distribution.add(want, got, feed, rows)
            padding = padding_of(want.shape, feed)
            if padding is not None:
                weights = ~padding * (np.float32(1) if weights is None else weights)
            if weights is not None and len(weights) == len(want):
                weights = weights[:rows]
            signal, noise = sums.add(want[:rows], got[:rows], weights, is_batched=rows is not None)
        nothing = np.zeros((len(signal), 0))
        return SampleError(signal, np.minimum(noise, ENDLESS), nothing, nothing, np.zeros(len(signal), bool))


def _of_entries(want: np.ndarray, got: np.ndarray, weights: np.ndarray | None, rows: int | None) -> SampleError:
    counted = np.broadcast_to(1.0 if weights is None else weights, want.shape)[:rows]
    shape = (rows or 1, math.prod(counted.shape) // (rows or 1))
    entries = counted.reshape(shape).sum(axis=1, keepdims=True)
    unequal = (counted * (want != got)[:rows]).reshape(shape).sum(axis=1, keepdims=True)
    nothing = np.zeros((len(entries), 0))
    return SampleError(nothing, nothing, entries, unequal, np.zeros(len(entries), bool))


def _spread(error: SampleError, samples: int) -> SampleError:
    """Sums of a whole batch are shared evenly among its samples."""
    if len(error.signal) == samples:
        return error
    sums = (error.signal, error.noise, error.entries, error.unequal)
    signal, noise, entries, unequal = (np.repeat(array / samples, samples, axis=0) for array in sums)
    return SampleError(signal, noise, entries, unequal, np.repeat(error.has_another_shape, samples))


def as_array(output: Any) -> np.ndarray:
    """Sequences and maps are compared as all their values in a row."""
    if not isinstance(output, list | Mapping):
        return np.asarray(output)
    entries = output.values() if isinstance(output, Mapping) else output
    parts = [as_array(entry).ravel() for entry in entries]
    return np.concatenate(parts) if parts else np.zeros(0, np.float32)
