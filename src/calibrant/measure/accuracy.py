"""Measures a quantized model's accuracy, batch by batch, against the float model's outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant.data import Batch, Sample
from calibrant.measure.metrics import OutputComparison, worst_sqnr
from calibrant.measure.outputs import OutputError, OutputRule, output_rule
from calibrant.measure.scoring import Scoring, TaskScore, score
from calibrant.measure.verdict import Verdict, accuracy_problems, worst_verdict
from calibrant.network.graph import Network
from calibrant.tasks import Task, recognise
from calibrant.tasks.generic import Generic, SampleError
from calibrant.tasks.labels import LabelMismatch
from calibrant.tasks.task import Outputs


@dataclass(frozen=True, eq=False)
class Accuracy:
    outputs: Sequence[OutputComparison]
    scoring: Scoring

    @property
    def sqnr_db(self) -> float | None:
        """That of the worst part of the worst output. None, which meets no budget, if it could not be measured."""
        return worst_sqnr(self.outputs)

    @property
    def task(self) -> TaskScore:
        return self.scoring.score

    @property
    def drop(self) -> float | None:
        """What `max_drop` bounds. None, which meets no budget, if it could not be measured."""
        return self.scoring.drop

    @property
    def verdict(self) -> Verdict:
        return worst_verdict(accuracy_problems(self.outputs, self.scoring))


@dataclass(frozen=True, eq=False)
class Criteria:
    """How a model is judged. It follows from the float model alone, so it is the same for every quantized one."""

    task: Task
    rules: Sequence[OutputRule]


def criteria_for(
    network: Network, metadata: Mapping[str, str], task: str | None, examples: Sequence[tuple[Batch, Outputs]]
) -> Criteria:
    """From the float model's outputs for the first few batches. `task` is the one that the user named."""
    first, outputs = examples[0]
    recognised = recognise(network, metadata, outputs, first.feed, task, first.samples)
    rules = [
        output_rule(network, recognised, name, [(outputs[name], batch.feed) for batch, outputs in examples])
        for name in network.outputs
    ]
    return Criteria(recognised, rules)


class AccuracyMeter:
    """Keeps a small record of each sample, and none of the outputs."""

    def __init__(self, criteria: Criteria) -> None:
        self._task = criteria.task
        self._errors = {rule.name: OutputError(rule) for rule in criteria.rules}
        self._samples: list[Sample] = []
        self._sample_errors: list[SampleError] = []
        self._records: list[Any] = []
        self._label_problem = ""

    def add(self, batch: Batch, want: Outputs, got: Outputs) -> None:
        samples = _samples_of(batch)
        self._samples += samples
        errors = [error.add(want[name], got[name], batch.feed, len(samples)) for name, error in self._errors.items()]
        self._sample_errors += _by_sample(errors)
        if not self._task.can_compare(want, got, batch.feed):
            self._task = Generic()  # which counts outputs of another shape as lost
        self._records += self._compare(batch, want, got, samples)

    def result(self) -> Accuracy:
        records = self._sample_errors if isinstance(self._task, Generic) else self._records
        outputs = [error.result() for error in self._errors.values()]
        return Accuracy(outputs, score(self._task, records, self._samples, self._label_problem))

    def _compare(self, batch: Batch, want: Outputs, got: Outputs, samples: Sequence[Sample]) -> Sequence[Any]:
        if not self._label_problem:
            try:
                return self._task.compare(want, got, batch.feed, samples)
            except LabelMismatch as error:
                self._label_problem = str(error)
        return self._task.compare(want, got, batch.feed, [replace(sample, label=None) for sample in samples])


def _samples_of(batch: Batch) -> Sequence[Sample]:
    record = batch.record
    return batch.samples or [Sample(f"{record.origin}, row {row}") for row in range(record.samples)]


def _by_sample(errors: Sequence[SampleError]) -> list[SampleError]:
    """From each output's sums for all samples, to each sample's sums for all outputs."""
    signal = np.hstack([error.signal for error in errors])
    noise = np.hstack([error.noise for error in errors])
    entries = np.hstack([error.entries for error in errors])
    unequal = np.hstack([error.unequal for error in errors])
    return [SampleError(*sums) for sums in zip(signal, noise, entries, unequal, strict=True)]
