"""Runs a quantized model beside the float one, on the real runtime, and fills in a `Comparison`."""

from __future__ import annotations

import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.backends.model import Backend, Providers, Stored
from calibrant.core.network.graph import Network
from calibrant.data import Batch, Feed, Passage
from calibrant.errors import CalibrantError
from calibrant.evaluate.accuracy import Accuracy, AccuracyMeter, Criteria, criteria_for, tensors_for_criteria
from calibrant.evaluate.comparison import Comparison
from calibrant.evaluate.latency import measure_latencies
from calibrant.evaluate.runnable import Run, Runnable, answering
from calibrant.evaluate.runtime import Execution
from calibrant.evaluate.second_runtime import HasSecondRuntime, check_on
from calibrant.evaluate.tasks import task_name
from calibrant.evaluate.tasks.labels import LabelMismatch
from calibrant.evaluate.tasks.language import LanguageModelling
from calibrant.evaluate.tasks.task import Outputs, second_run_of
from calibrant.evaluate.verdict import Finding
from calibrant.flow.spill import Activations, Store
from calibrant.graph.jobs.backend import backend_of, file_backend_of
from calibrant.graph.planning.target import Target
from calibrant.support.memory import release_memory
from calibrant.support.parallel import one_blas_thread
from calibrant.support.progress import track

_ANALYSED_BATCHES = 4  # for the report's error of each layer
# The criteria are set from the float outputs of this many samples, or bytes. More are surer, and take more memory.
_EXAMPLE_SAMPLES = 32
_EXAMPLE_BYTES = 64 << 20
_REFERENCE_BYTES = 256 << 20  # of float outputs that a search keeps in memory; the rest go to disk
_LISTED_STATES = 4
_SIMULATOR_SECONDS = 60  # longer gives a surer verdict; one photo can take half a minute

Answered = tuple[Batch, Outputs]
"""A batch, and what the float model gives for it."""

Judge = Callable[[Stored], Accuracy]
"""Runs a quantized model on batches that the float model has answered already."""


@dataclass(frozen=True, eq=False)
class Verifier:
    source: Stored  # the float model
    target: Target
    providers: Providers = None
    module: Run | None = None  # the PyTorch module that `source` was exported from, which is then the reference
    task: str | None = None  # the one that the user named
    labels_required: bool = False  # the user named labels, so those that do not fit are refused

    def __post_init__(self) -> None:
        if self.task is not None:
            task_name(self.task)

    def session(self, quantized: Stored) -> Any:
        return file_backend_of(self.source).session(quantized, self.target, self.providers)

    def float_session(self) -> Any:
        return file_backend_of(self.source).session(self.source, None, self.providers)

    def check_labels(self, first: Batch) -> None:
        """Refuse before the work labels that the user named, if one batch shows that they do not fit."""
        samples = [sample for sample in first.samples if sample.label is not None]
        if not (self.labels_required and samples):
            return
        criteria, _ = self._answer([first], self.module or self._float.start())
        try:
            criteria.task.check_labels(samples)
        except LabelMismatch as error:
            raise _unfit_labels(str(error), criteria.task.name) from None

    def reference(self, batches: Iterable[Batch]) -> Judge:
        """Run the float model once on these batches, to judge any number of quantized ones against."""
        criteria, answered = self._answer(batches, self.module or self._float.start())
        return _Reference(self, criteria, answered).accuracy

    def accuracy(self, quantized: Stored, criteria: Criteria, answered: Iterable[Answered]) -> Accuracy:
        runnable = self._runnable(quantized)
        return self._accuracy(runnable.name, runnable.start(), criteria, answered)

    def unmeasured(self, quantized: Stored) -> Comparison:
        return Comparison(self.source.name, self.target.name, self.source.size, quantized.size)

    def audit(self, quantized: Stored, reasons: Mapping[str, str], batch: Batch | None = None) -> Comparison:
        """All but accuracy and latency. `reasons` say why nodes were left in float."""
        return self._audit(quantized, self._runnable(quantized), reasons, batch)

    def compare(
        self, quantized: Stored, batches: Iterable[Batch], data: str, reasons: Mapping[str, str], may_stop: bool = False
    ) -> Comparison:
        """Measure everything, in one pass over the batches. `data` is their `SampleRole`.

        With `may_stop`, a simulator gets only as many of them as it can run in `_SIMULATOR_SECONDS`.
        """
        release_memory()
        run_float = self._float.start()
        runnable = self._runnable(quantized)
        run_quantized = runnable.start()
        first: list[Batch] = []
        criteria, answered = self._answer(_noting(track(batches, "Verifying"), first), self.module or run_float)
        if may_stop and runnable.runtime.execution is Execution.SIMULATOR:
            answered = _for_seconds(answered, _SIMULATOR_SECONDS)
        accuracy = self._accuracy(quantized.name, run_quantized, criteria, answered)
        facts = [("state", _describe_state(first[0].passage, accuracy))] if first[0].passage else []
        findings: Sequence[Finding] = ()
        if isinstance(runnable, HasSecondRuntime) and (second := runnable.second_runtime):
            row, findings = check_on(second, run_float, run_quantized, first)
            facts.append((second.name, row))
        latencies = []
        baseline = self._runnable(self.source)
        if runnable.runtime.is_timed and baseline.runtime.is_timed:
            is_another_runtime = baseline.runtime != self._float.runtime
            if is_another_runtime:
                run_float = baseline.start()
            if self.module or is_another_runtime:
                run_float(first[0].feed, first[0].record.origin)  # its first run is slower
            is_language_model = isinstance(criteria.task, LanguageModelling)
            latencies = measure_latencies(run_float, run_quantized, first[0], is_language_model)
        del run_float, run_quantized, baseline, answered  # the audit loads the model again
        release_memory()

        audited = self._audit(quantized, runnable, reasons, first[0])
        comparison = replace(audited, data=str(data), samples=accuracy.task.samples, outputs=accuracy.outputs)
        if latencies:
            times = latencies[0]
            comparison = replace(comparison, float_latency_ms=times.float_ms, quantized_latency_ms=times.quantized_ms)
        source = self.source
        backend = self._backend
        network = self._float.network
        return replace(
            comparison,
            accuracy=accuracy,
            latencies=latencies,
            facts=facts,
            job_findings=findings,
            analyse=lambda: replace(backend.analyse(source, quantized, first), network=network),
        )

    def _audit(
        self, quantized: Stored, runnable: Runnable, reasons: Mapping[str, str], batch: Batch | None
    ) -> Comparison:
        audit = runnable.kernels(reasons, batch)
        return replace(
            self.unmeasured(quantized),
            fusion=audit.fusion,
            kernels=audit.kernels,
            weights=audit.weights,
            runtime=audit.runtime or runnable.runtime,
            runtime_warnings=audit.warnings,
        )

    @property
    def _backend(self) -> Backend[Any]:
        return backend_of(self.source)

    @cached_property
    def _float(self) -> Runnable:
        return self._backend.runnable(self.source, None, self.providers)

    def _runnable(self, quantized: Stored) -> Runnable:
        return backend_of(quantized).runnable(quantized, self.target, self.providers)

    def _answer(self, batches: Iterable[Batch], run: Run) -> tuple[Criteria, Iterator[Answered]]:
        """The criteria, from the first few batches, and the float outputs of all, as they are asked for."""
        network = self._float.network
        if _draws_random_numbers(network):
            run = _twice(run)
        answer = answering(run)
        answered = ((batch, answer(batch)) for batch in batches)
        examples: list[Answered] = []
        samples = 0
        size = 0
        for batch, outputs in answered:
            examples.append((batch, outputs))
            samples += batch.record.samples
            size += sum(output.nbytes for output in outputs.values() if isinstance(output, np.ndarray))
            if samples >= _EXAMPLE_SAMPLES or size >= _EXAMPLE_BYTES:
                break
        if not examples:
            raise CalibrantError("There are no samples to verify on. Give --data or --eval-data.")
        inner: Mapping[str, np.ndarray] = {}
        if names := tensors_for_criteria(network):
            with suppress(CalibrantError):  # the values of the outputs alone then tell their parts
                inner = self._float.tensors(examples[0][0], names)
        joined = [(batch.joined(), outputs) for batch, outputs in examples]
        criteria = criteria_for(network, self._float.metadata, self.task, joined, inner)
        return criteria, chain(iter(examples), answered)

    def _accuracy(self, name: str, run: Run, criteria: Criteria, answered: Iterable[Answered]) -> Accuracy:
        meter = AccuracyMeter(criteria, self.labels_required)
        answer = answering(run)
        for batch, want in answered:
            got = answer(replace(batch, feed=criteria.task.guided(batch.feed, want)))
            missing = [rule.name for rule in criteria.rules if rule.name not in got]
            if missing:
                raise CalibrantError(f"{name} lacks the output {missing[0]!r} of {self.source.name}. Check the paths.")
            with one_blas_thread():  # idle ones would spin, beside the runtime's
                meter.add(batch.joined(), want, got)
            del want, got  # or they would stay in memory during the next batch
        accuracy = meter.result()
        if self.labels_required and accuracy.scoring.label_problem:
            raise _unfit_labels(accuracy.scoring.label_problem, accuracy.task.name)
        return accuracy


class _Reference:
    """The float model's outputs for some batches: in memory up to a bound, and on disk beyond it."""

    def __init__(self, verifier: Verifier, criteria: Criteria, answered: Iterable[Answered]) -> None:
        self._verifier = verifier
        self._criteria = criteria
        folder = tempfile.mkdtemp(prefix="calibrant-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        store = Store(Path(folder), _REFERENCE_BYTES)
        self._answered: list[Answered] = []
        for batch, outputs in answered:
            held = Activations(store, {})
            held.advance(outputs, kept=outputs)
            self._answered.append((batch, held))

    def accuracy(self, quantized: Stored) -> Accuracy:
        """Run a quantized model on the same batches."""
        answered = ((batch, dict(outputs)) for batch, outputs in self._answered)
        return self._verifier.accuracy(quantized, self._criteria, answered)


def _for_seconds(answered: Iterator[Answered], seconds: float) -> Iterator[Answered]:
    """At least one, and further ones until the time is up."""
    deadline = time.monotonic() + seconds
    for each in answered:
        yield each
        if time.monotonic() > deadline:
            return


def _noting(batches: Iterable[Batch], first: list[Batch]) -> Iterator[Batch]:
    """Passes the batches on, and adds the first few to a list."""
    for batch in batches:
        if len(first) < _ANALYSED_BATCHES:
            first.append(batch)
        yield batch


def _describe_state(passage: Passage, accuracy: Accuracy) -> str:
    handed = [f"{output!r} feeds {name!r}" for name, output in passage.states.items()]
    how = ", ".join(handed[:_LISTED_STATES]) or "the model keeps it inside"
    if len(handed) > _LISTED_STATES:
        how += f" and {len(handed) - _LISTED_STATES} more"
    return f"carried from call to call in {accuracy.scoring.distinct} passages, and reset for each recording; {how}"


def _unfit_labels(problem: str, task: str) -> CalibrantError:
    return CalibrantError(
        f"The labels do not fit: {problem}. The task was taken to be {task}. Mend the labels, or leave them out."
    )


def _draws_random_numbers(network: Network) -> bool:
    """With a seed, both models draw the same ones."""
    random = [op for op in network.ops if op.kind.startswith(("Random", "Bernoulli", "Multinomial"))]
    return any("seed" not in op.attributes for op in random)


def _twice(run: Run) -> Run:
    """Also gives the outputs of a second run, which show the model's own noise."""

    def run_twice(feed: Feed, origin: str) -> Outputs:
        first = run(feed, origin)
        return {**first, **{second_run_of(name): value for name, value in run(feed, origin).items()}}

    return run_twice
