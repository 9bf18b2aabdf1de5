"""Verifies a model with several signatures: each as a model of its own, on the batches that are meant for it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from calibrant.backends.model import HasSignatures, Providers, Stored
from calibrant.data import Batch
from calibrant.errors import CalibrantError, some_names
from calibrant.evaluate.accuracy import Accuracy
from calibrant.evaluate.comparison import Comparison
from calibrant.evaluate.runnable import Run
from calibrant.evaluate.verdict import Finding, Verdict
from calibrant.evaluate.wording import describe_agreement
from calibrant.graph.jobs.backend import as_given
from calibrant.graph.jobs.verification import Judge, Verifier
from calibrant.graph.planning.target import Target


def verifier_for(
    source: Stored, target: Target, providers: Providers, module: Run | None, task: str | None, labels_required: bool
) -> Verifier:
    kind = _EachSignature if len(_signatures(source)) > 1 else Verifier
    return kind(source, target, providers, module, task, labels_required)


@dataclass(frozen=True, eq=False)
class _EachSignature(Verifier):
    """The figures are those of the first signature that has data. The others add their outputs and their findings."""

    def check_labels(self, first: Batch) -> None:
        self._verifiers[first.signature].check_labels(first)

    def reference(self, batches: Iterable[Batch]) -> Judge:
        judges = {key: self._verifiers[key].reference(own) for key, own in self._sorted(batches).items()}

        def accuracy(quantized: Stored) -> Accuracy:
            return self._joined({key: judge(self._part(quantized, key)) for key, judge in judges.items()})

        return accuracy

    def compare(
        self, quantized: Stored, batches: Iterable[Batch], data: str, reasons: Mapping[str, str], may_stop: bool = False
    ) -> Comparison:
        by_signature = self._sorted(batches)
        parts = {
            key: self._verifiers[key].compare(self._part(quantized, key), own, data, reasons, may_stop)
            for key, own in by_signature.items()
        }
        first_key, first = next(iter(parts.items()))
        whole = self.audit(quantized, reasons, by_signature[first_key][0])
        accuracy = self._joined({key: part.accuracy for key, part in parts.items() if part.accuracy})
        facts = [
            (f"signature {self._name(key)}", f"on {part.samples} samples; {describe_agreement(part.scoring)}")
            for key, part in parts.items()
            if part.scoring
        ]
        return replace(
            first,
            float_bytes=whole.float_bytes,
            quantized_bytes=whole.quantized_bytes,
            kernels=whole.kernels,
            weights=whole.weights,
            runtime_warnings=whole.runtime_warnings,
            accuracy=accuracy,
            outputs=accuracy.outputs,
            facts=(*facts, *first.facts),
            job_findings=(
                *(each for part in parts.values() for each in part.job_findings),
                *self._not_run(parts),
                *self._not_run_together(),
            ),
        )

    @cached_property
    def _verifiers(self) -> Mapping[str, Verifier]:
        """The task that the user named is that of the first."""
        return {
            key: Verifier(part, self.target, self.providers, None, None if key else self.task, self.labels_required)
            for key, part in _signatures(self.source).items()
        }

    def _sorted(self, batches: Iterable[Batch]) -> dict[str, list[Batch]]:
        by_signature: dict[str, list[Batch]] = {key: [] for key in self._verifiers}
        for batch in batches:
            by_signature[batch.signature].append(batch)
        return {key: own for key, own in by_signature.items() if own} or {"": []}

    def _part(self, quantized: Stored, key: str) -> Stored:
        part = _signatures(quantized).get(key)
        if part is None:
            raise CalibrantError(
                f"{quantized.name} lacks the signature {key!r} of {self.source.name}. Check the paths."
            )
        return part

    def _name(self, key: str) -> str:
        assert isinstance(self.source, HasSignatures)
        return key or self.source.first_signature

    def _joined(self, accuracies: Mapping[str, Accuracy]) -> Accuracy:
        first, *others = accuracies
        return replace(accuracies[first], others={self._name(key): accuracies[key] for key in others})

    def _not_run_together(self) -> list[Finding]:
        dependent = [key for key, entry in as_given(self.source).network.signatures.items() if entry.reads_from_others]
        cause = f"the signatures {some_names(dependent)} read variables that others write, and were only run alone"
        return [Finding(Verdict.UNMEASURED, cause, "Check them in the order that you call them.")] if dependent else []

    def _not_run(self, run: Mapping[str, Comparison]) -> list[Finding]:
        missing = [key for key in self._verifiers if key not in run]
        if not missing:
            return []
        inputs = some_names([spec.name for spec in self._verifiers[missing[0]].source.specs])
        cause = f"no samples were run on the signatures {some_names([self._name(key) for key in missing])}"
        remedy = f"Add samples under the names of their inputs, such as {inputs}."
        return [Finding(Verdict.UNMEASURED, cause, remedy)]


def _signatures(stored: Stored) -> Mapping[str, Stored]:
    return stored.signatures if isinstance(stored, HasSignatures) else {"": stored}
