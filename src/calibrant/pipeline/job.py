"""`Job`: one run of `quantize`, from its checked arguments to the result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from calibrant.backends.model import Adaptable, Prepared, Providers
from calibrant.backends.onnx.parts.stored import Parts
from calibrant.data import Data, batches, describe_reading
from calibrant.errors import warn
from calibrant.measure.comparison import Comparison
from calibrant.measure.figures import BudgetOutcome, drop_of, with_budget
from calibrant.pipeline.adapting import adaptation_for
from calibrant.pipeline.backend import backend_of, check_target
from calibrant.pipeline.budget import Budget
from calibrant.pipeline.collect import Compute
from calibrant.pipeline.evidence import Evidence
from calibrant.pipeline.folders import as_folder
from calibrant.pipeline.gather import gather
from calibrant.pipeline.opening import Source, check_plan, check_statistics, open_model, prepare_for
from calibrant.pipeline.parts import as_parts_folder, check_parts_job
from calibrant.pipeline.result import OneFile, Result
from calibrant.pipeline.search import Candidate, Search
from calibrant.pipeline.split import Split, Splitter
from calibrant.pipeline.verification import Verifier
from calibrant.planning.encoding import with_all_codes
from calibrant.planning.plan import Plan, schemes_in
from calibrant.planning.planner import Planner
from calibrant.planning.rules import RuleSet
from calibrant.planning.target import Target
from calibrant.stats import Statistics


class _Opened(NamedTuple):
    source: Source
    model: Prepared
    verifier: Verifier


@dataclass(frozen=True)
class Job:
    target: Target
    rules: RuleSet
    budget: Budget
    verify: bool
    task: str | None
    providers: Providers
    compute: Compute
    protected: Sequence[Path]  # the files that the result must never overwrite, besides the model's

    def replay(self, model: Any, plan: Plan, data: Data | None, evaluation: Data | None) -> Result:
        """Write a stored plan again. The data only verifies it."""
        opened = self._open(model, data, evaluation, plan.fingerprint)
        check_plan(plan, opened.model)
        if plan.adaptation and isinstance(opened.model, Adaptable):
            opened = opened._replace(model=opened.model.adapted(plan.adaptation))
        source, prepared, verifier = opened
        data = source.data
        evaluation = source.evaluation
        splitter = Splitter(keep=self.verify)
        if data and not evaluation:
            splitter.skim(batches(data, prepared.inputs))
        written = prepared.write(with_all_codes(plan, prepared.network, self.target), self.target)
        candidate = Candidate(plan, written)
        evidence = Evidence(splitter.split(), evaluation, prepared.loaded, None, True)
        return self._result(opened, candidate, None, self._measure(candidate, verifier, evidence))

    def run(self, model: Any, data: Data | None, evaluation: Data | None, stats: Statistics | None) -> Result:
        """Quantize from data, from statistics, or from the weights alone."""
        fingerprint = None if stats is None else stats.fingerprint
        opened = self._open(model, data, evaluation, fingerprint)
        if stats is not None:
            check_statistics(stats, opened.model)
        opened = self._adapted(opened)
        source, prepared, verifier = opened
        data = source.data
        evaluation = source.evaluation

        gathered = gather(
            prepared,
            Planner.of(prepared.network, self.rules, self.target),
            data,
            stats,
            self.compute,
            keep=self._is_measured,
            hold_out=self._is_measured and evaluation is None and stats is None,
            budget=self.budget,
        )
        evidence = Evidence(gathered.split, evaluation, prepared.loaded, gathered.stats, False)
        if not self.budget:
            plan = gathered.planner.plan()
            candidate = Candidate(plan, prepared.write(plan, self.target))
            return self._result(opened, candidate, gathered.stats, self._measure(candidate, verifier, evidence))

        # Without labels of their own, the tuning samples would be held to another figure than the budget's.
        can_steer = self.budget.min_sqnr is not None or not _has_labels(evaluation) or _has_labels(data)
        split = gathered.split if can_steer else replace(gathered.split, tuning=())
        search = Search(prepared, gathered.planner, verifier, self.budget)
        candidate, comparison, outcome = self._meet_budget(search, split, verifier, evidence)
        return self._result(opened, candidate, gathered.stats, with_budget(comparison, outcome), outcome.met)

    @property
    def _is_measured(self) -> bool:
        return self.verify or self.budget.bounds_accuracy

    def _open(self, model: Any, data: Data | None, evaluation: Data | None, fingerprint: str | None) -> _Opened:
        source = open_model(model, data, evaluation)
        check_target(source.stored, self.target)
        if isinstance(source.stored, Parts):
            check_parts_job(source.stored, self.target, self.budget, self._is_measured)
        verifier = Verifier(
            source.stored,
            self.target,
            self.providers,
            source.original,
            self.task or source.task,
            labels_required=_has_labels(evaluation or data),
        )
        return _Opened(source, prepare_for(source.stored, self.providers, fingerprint), verifier)

    def _adapted(self, opened: _Opened) -> _Opened:
        """With the target's rewrites, and input shapes from the data."""
        source, model, verifier = opened
        if not isinstance(model, Adaptable):
            return opened
        adaptation, data, evaluation = adaptation_for(self.target, model.inputs, source.data, source.evaluation)
        if adaptation:
            model = model.adapted(adaptation)
        return _Opened(replace(source, data=data, evaluation=evaluation), model, verifier)

    def _meet_budget(
        self, search: Search, split: Split, verifier: Verifier, evidence: Evidence
    ) -> tuple[Candidate, Comparison, BudgetOutcome]:
        """The tuning samples steer. Those that are reported on join in only if they disagree, which is then said."""
        rung = search.lowest_passing(split.tuning) if split.tuning or self.budget.metric else 0
        while True:
            candidate = search.candidate(rung)
            comparison = self._measure(candidate, verifier, evidence, self.budget.needs_samples)
            outcome = self._outcome(search, rung, comparison)
            if outcome.met or search.is_last(rung):
                return candidate, comparison, outcome
            rung = search.lowest_passing(evidence.listed(), least=rung + 1)

    def _outcome(self, search: Search, rung: int, comparison: Comparison) -> BudgetOutcome:
        budget = self.budget
        fits = budget.max_bytes is None or comparison.quantized_bytes <= budget.max_bytes
        if budget.metric is None:
            return BudgetOutcome(str(budget), fits and budget.allows(comparison.sqnr_db, drop_of(comparison)))
        before = search.float_score
        after = search.score(rung)
        return BudgetOutcome(str(budget), fits and budget.allows(comparison.sqnr_db, before - after), before, after)

    def _measure(
        self, candidate: Candidate, verifier: Verifier, evidence: Evidence, always: bool = False
    ) -> Comparison:
        if not (self.verify or always):
            return verifier.unmeasured(candidate.model)
        reasons = {layer.name: layer.reason for layer in candidate.plan.layers if layer.mode.has_float_input}
        return evidence.measure(verifier, candidate.model, reasons)

    def _result(
        self,
        opened: _Opened,
        candidate: Candidate,
        stats: Statistics | None,
        comparison: Comparison,
        budget_met: bool | None = None,
    ) -> Result:
        for message in self._warnings(candidate, budget_met):
            warn(message)
        for message in comparison.warnings:
            warn(message)
        source = opened.source
        inputs = [*source.stored.files, *self.protected]
        summaries = [describe_reading(data, opened.model.inputs) for data in (source.data, source.evaluation) if data]
        read = [summary for summary in summaries if summary is not None]
        result = Result(candidate.plan, stats, comparison, budget_met, OneFile(candidate.model), inputs, read)
        if isinstance(candidate.model, Parts):
            return as_parts_folder(result, candidate.model)
        return as_folder(result, source.folder) if source.folder else result

    def _warnings(self, candidate: Candidate, budget_met: bool | None) -> Iterator[str]:
        plan = candidate.plan
        if not schemes_in(plan):
            reasons = "".join(f" {layer.name}: {layer.reason}." for layer in plan.layers[:3])
            yield "NOTHING WAS QUANTIZED." + (
                reasons or " No Conv, ConvTranspose, Gemm or MatMul has a float32 weight."
            )
        if self.target.saturates and plan.recipe.get("reduce_range") is False:
            yield "With full-range int8 weights this model gives wrong results on x86 CPUs without VNNI."
        yield from backend_of(candidate.model).broken_rules(candidate.model, self.target)
        if budget_met is False:
            yield f"BUDGET NOT MET: no mix of precisions was found that reaches {self.budget}. This is the closest."


def _has_labels(data: Data | None) -> bool:
    """Whether the user named labels for it."""
    return data is not None and data.labels is not None
