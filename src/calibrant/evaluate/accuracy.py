"""Measures a quantized model's accuracy, batch by batch, against the float model's outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from calibrant.core.network.branches import tensors_for_branches
from calibrant.core.network.graph import Network
from calibrant.data import Batch, Sample
from calibrant.evaluate.intervals import Sampling
from calibrant.evaluate.likeness import Likeness
from calibrant.evaluate.lists import Matched, OrderedLists, find_lists, match, tensors_for_lists
from calibrant.evaluate.metrics import OutputComparison, worst_sqnr
from calibrant.evaluate.outputs import OutputError, OutputEvidence, OutputRule, as_array, output_rule, with_perplexities
from calibrant.evaluate.scoring import Scoring, TaskScore, score
from calibrant.evaluate.tasks import Task, recognise
from calibrant.evaluate.tasks.generic import Generic, SampleError
from calibrant.evaluate.tasks.labels import LabelMismatch
from calibrant.evaluate.tasks.language import LanguageModelling
from calibrant.evaluate.tasks.signature import describe_output, is_cache
from calibrant.evaluate.tasks.task import Outputs, second_run_of
from calibrant.evaluate.verdict import Finding, Verdict, findings_about, worst_verdict

_NOISY_DB = 6.0  # an error no further than this beyond that between two float runs may be nothing but their noise


@dataclass(frozen=True, eq=False)
class Accuracy:
    evidence: Sequence[OutputEvidence]
    scoring: Scoring
    others: Mapping[str, Accuracy] = field(default_factory=dict)  # those of the model's further signatures

    @property
    def outputs(self) -> list[OutputComparison]:
        outputs = [each.figures for each in self.evidence]
        for key, other in self.others.items():
            outputs += [replace(output, name=f"{key}/{output.name}") for output in other.outputs]
        return outputs

    @property
    def sqnr_db(self) -> float | None:
        """The SQNR of the worst part of the worst output; None if it could not be measured."""
        sqnr = worst_sqnr(self.outputs)
        return sqnr.value if sqnr else None

    @property
    def task(self) -> TaskScore:
        return self.scoring.score

    @cached_property
    def findings(self) -> list[Finding]:
        """All that keeps the verdict from being "close"."""
        findings = findings_about(self.evidence, self.scoring)
        for key, other in self.others.items():
            findings += [replace(each, cause=f"in the signature {key!r}, {each.cause}") for each in other.findings]
        return findings

    @property
    def verdict(self) -> Verdict:
        return worst_verdict(self.findings)


@dataclass(frozen=True, eq=False)
class Criteria:
    """How a model is judged. It follows from the float model alone, so it is the same for every quantized one."""

    task: Task
    rules: Sequence[OutputRule]
    lists: Sequence[OrderedLists] = ()


def tensors_for_criteria(network: Network) -> set[str]:
    """The activations that show how the outputs are put together. Most models need none."""
    outputs = [name for name in network.outputs if not is_cache(name)]
    return tensors_for_lists(network).union(*(tensors_for_branches(network, name) for name in outputs))


def criteria_for(
    network: Network,
    metadata: Mapping[str, str],
    task: str | None,
    examples: Sequence[tuple[Batch, Outputs]],
    inner: Mapping[str, np.ndarray],
) -> Criteria:
    """Work out how a model is judged.

    Args:
        network: The float model.
        metadata: What its exporter noted.
        task: The one that the user named.
        examples: Its outputs for the first few batches.
        inner: The values of `tensors_for_criteria` for the first of those.
    """
    first, outputs = examples[0]
    network = replace(network, outputs=tuple(name for name in network.outputs if name in outputs))  # without states
    answers = {name: value for name, value in outputs.items() if name not in map(second_run_of, outputs)}
    recognised = recognise(network, metadata, answers, first.feed, task, first.samples, inner)
    lists = find_lists(network, [each for _, each in examples], first.feed, inner, recognised.listed_outputs)
    list_axes = {name: place.axis for each in lists for name, place in each.places.items()}
    rules = []
    for name in network.outputs:
        output = describe_output(network, name, as_array(outputs[name]), inner)
        values = [(each[name], batch.feed) for batch, each in examples]
        rules.append(output_rule(output, recognised, values, list_axes.get(name)))
    return Criteria(recognised, rules, lists)


class AccuracyMeter:
    """Keeps a small record of each sample, and none of the outputs."""

    def __init__(self, criteria: Criteria, labels_required: bool = False) -> None:
        self._task = criteria.task
        self._lists = criteria.lists
        self._labels_required = labels_required
        self._errors = {rule.name: OutputError(rule) for rule in criteria.rules}
        self._own_errors = {rule.name: OutputError(rule) for rule in criteria.rules}  # between two float runs
        self._is_random = False
        self._samples: list[Sample] = []
        self._likeness = Likeness()
        self._batch_numbers: list[int] = []
        self._records: list[Any] = []
        self._label_problem = ""

    def add(self, batch: Batch, want: Outputs, got: Outputs) -> None:
        samples = _samples_of(batch)
        self._batch_numbers += [len(self._samples)] * len(samples)
        self._samples += samples
        if batch.passage:
            self._likeness.add_as_one(batch.record.digest, len(samples))
        else:
            self._likeness.add(batch.feed, len(samples))
        got = self._add_errors(self._errors, batch, want, got)
        if all(second_run_of(name) in want for name in self._errors):
            self._is_random = True
            self._add_errors(self._own_errors, batch, want, {name: want[second_run_of(name)] for name in self._errors})
        if not self._task.can_compare(want, got, batch.feed):
            self._task = Generic()
        self._records += self._compare(batch, want, got, samples)

    def result(self) -> Accuracy:
        sampling = Sampling(self._likeness.identities(), self._batch_numbers)
        by_name = {name: self._evidence(name, sampling) for name in self._errors}
        task = self._task
        if isinstance(task, LanguageModelling) and (perplexities := task.perplexities(self._records, sampling)):
            by_name[task.outputs[0]] = with_perplexities(by_name[task.outputs[0]], perplexities)
        evidence = list(by_name.values())
        records = self._records
        if isinstance(self._task, Generic):
            records = _by_sample([error.by_sample() for error in self._errors.values()])
        scoring = score(self._task, records, self._samples, sampling, self._label_problem)
        return Accuracy(evidence, replace(scoring, labels_required=self._labels_required))

    def _add_errors(self, errors: Mapping[str, OutputError], batch: Batch, want: Outputs, got: Outputs) -> Outputs:
        """Returns `got` as the task is to see it: with picked tokens in the float model's order."""
        for_task = dict(got)
        matched: dict[str, Matched] = {}
        for lists in self._lists:
            pairs = match(lists, want, got)
            matched |= pairs
            if lists.passes_layers:
                for_task |= {name: pair.got for name, pair in pairs.items()}
        for name, error in errors.items():
            before, after, weights = matched.get(name) or (want[name], got[name], None)
            error.add(before, after, batch.feed, len(_samples_of(batch)), weights)
        return for_task

    def _evidence(self, name: str, sampling: Sampling) -> OutputEvidence:
        evidence = self._errors[name].result(sampling)
        if name in self._task.outputs and not self._task.is_judged_by_values:
            return OutputEvidence(OutputComparison(name, undefined_share=evidence.figures.undefined_share))
        if not self._is_random:
            return evidence
        return replace(evidence, is_noisy=_explains(self._own_errors[name].result(sampling), evidence))

    def _compare(self, batch: Batch, want: Outputs, got: Outputs, samples: Sequence[Sample]) -> Sequence[Any]:
        if not self._label_problem:
            try:
                return self._task.compare(want, got, batch.feed, samples)
            except LabelMismatch as error:
                self._label_problem = str(error)
        return self._task.compare(want, got, batch.feed, [replace(sample, label=None) for sample in samples])


def _explains(own: OutputEvidence, measured: OutputEvidence) -> bool:
    """Whether the difference between two runs of the float model is about as large as the one that was measured."""
    if own.figures.mismatched_batches:
        return True
    if own.equal and measured.equal:
        return 1 - own.equal.value > (1 - measured.equal.value) / 2
    before = own.figures.sqnr_db
    after = measured.figures.sqnr_db
    return before is not None and after is not None and before < after + _NOISY_DB


def _samples_of(batch: Batch) -> Sequence[Sample]:
    record = batch.record
    return batch.samples or [Sample(f"{record.origin}, row {row}") for row in range(record.samples)]


def _by_sample(errors: Sequence[SampleError]) -> list[SampleError]:
    """From each output's sums for all samples, to each sample's sums for all outputs."""
    signal = np.hstack([error.signal for error in errors])
    noise = np.hstack([error.noise for error in errors])
    entries = np.hstack([error.entries for error in errors])
    unequal = np.hstack([error.unequal for error in errors])
    has_another_shape = np.any([error.has_another_shape for error in errors], axis=0)
    return [SampleError(*sums) for sums in zip(signal, noise, entries, unequal, has_another_shape, strict=True)]
