"""`Job`: one run of `quantize`, from its checked arguments to the result."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from calibrant.backends.model import Adaptable, Prepared, Providers
from calibrant.backends.onnx.seq2seq.stored import Seq2Seq
from calibrant.core.recipes.rules import RuleSet
from calibrant.core.stats import Statistics
from calibrant.data import Data, batches, describe_reading
from calibrant.data.sources import can_be_read_again
from calibrant.data.split import Split, Splitter, skimmed_batches
from calibrant.errors import warn
from calibrant.evaluate.budget import Budget, BudgetOutcome, Demand
from calibrant.evaluate.comparison import Comparison
from calibrant.evaluate.verdict import Finding, Verdict, samples_needed
from calibrant.flow.overwriting import protect_inputs
from calibrant.flow.result import Result
from calibrant.graph.jobs.adapting import adaptation_for
from calibrant.graph.jobs.backend import OneFile, backend_of, check_target, voice_config_of
from calibrant.graph.jobs.collect import Compute
from calibrant.graph.jobs.evidence import Evidence
from calibrant.graph.jobs.folders import as_folder, check_folder_output
from calibrant.graph.jobs.gather import gather
from calibrant.graph.jobs.opening import OpenedModel, check_plan, check_statistics, open_model, prepare_for
from calibrant.graph.jobs.rescue import rescued
from calibrant.graph.jobs.search import Candidate, Search
from calibrant.graph.jobs.seq2seq import as_seq2seq_folder, check_seq2seq_job
from calibrant.graph.jobs.signatures import verifier_for
from calibrant.graph.jobs.verification import Verifier
from calibrant.graph.planning.encoding import with_all_codes
from calibrant.graph.planning.entries import EdgeTypes
from calibrant.graph.planning.plan import Plan, schemes_in
from calibrant.graph.planning.planner import Planner
from calibrant.graph.planning.target import Target
from calibrant.hub import GraphRole, find_folder, names_folder
from calibrant.hub.companions import check_links
from calibrant.support.files import PathLike, check_outputs
from calibrant.support.progress import working_on


class _Opened(NamedTuple):
    source: OpenedModel
    model: Prepared
    verifier: Verifier


@dataclass(frozen=True)
class Job:
    target: Target
    edges: EdgeTypes
    rules: RuleSet
    budget: Budget
    verify: bool
    task: str | None
    providers: Providers
    compute: Compute
    protected: Sequence[Path]  # the files that the result must never overwrite, besides the model's

    def check_files(self, model: Any, output: PathLike | None) -> None:
        """Raise before the work if the quantized model could not be saved there, or would take in a foreign file."""
        if names_folder(model):
            folder = find_folder(model)
            check_links(folder)
            if output is not None:
                check_folder_output(output, folder)
        else:
            check_outputs([output], [model] if isinstance(model, str | os.PathLike) else [])
        protect_inputs([output], self.protected)

    def replay(self, model: Any, plan: Plan, data: Data | None, evaluation: Data | None) -> Result:
        """Write a stored plan again. The data only verifies it."""
        opened = self._open(model, data, evaluation, plan.fingerprint)
        check_plan(plan, opened.model)
        edges = EdgeTypes(self.edges.inputs or plan.edges.inputs, self.edges.outputs or plan.edges.outputs)
        plan = replace(plan, edges=edges)
        if plan.adaptation and isinstance(opened.model, Adaptable):
            opened = opened._replace(model=opened.model.adapted(plan.adaptation))
        source, prepared, verifier = opened
        data = source.data
        evaluation = source.evaluation
        splitter = Splitter(keep=self.verify)
        if data and self.verify and not evaluation:
            splitter.skim(skimmed_batches(data, prepared.inputs, splitter.must_see))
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
            Planner.of(prepared.network, self.rules, self.target, self.edges),
            data,
            stats,
            self.compute,
            keep=self._is_measured or self.target.auto.is_rescued,
            hold_out=self._is_measured and evaluation is None and stats is None,
            budget=self.budget,
        )
        evidence = Evidence(gathered.split, evaluation, prepared.loaded, gathered.stats, False)
        if not self.budget:
            with working_on("Choosing ranges and rounding weights"):
                plan = gathered.planner.plan()
                planned = Candidate(plan, prepared.write(plan, self.target))
            kept = gathered.split.tuning or gathered.split.held_out
            candidate = rescued(planned, prepared, gathered.planner, verifier, kept)
            if candidate is not planned and not gathered.split.tuning and evaluation is None:
                evidence.listed()  # with statistics, the samples that have steered are those that are reported on
            return self._result(opened, candidate, gathered.stats, self._measure(candidate, verifier, evidence))

        # Without labels of their own, the tuning samples would be held to another figure than the budget's.
        can_steer = self.budget.min_sqnr is not None or not _has_labels(evaluation) or _has_labels(data)
        split = gathered.split if can_steer else replace(gathered.split, tuning=())
        search = Search(prepared, gathered.planner, verifier, self.budget)
        candidate, comparison = self._meet_budget(search, split, verifier, evidence)
        return self._result(opened, candidate, gathered.stats, comparison)

    @property
    def _is_measured(self) -> bool:
        return self.verify or self.budget.bounds_accuracy

    @working_on("Opening the model")
    def _open(self, model: Any, data: Data | None, evaluation: Data | None, fingerprint: str | None) -> _Opened:
        source = open_model(model, data, evaluation)
        check_target(source.stored, self.target)
        if isinstance(source.stored, Seq2Seq):
            check_seq2seq_job(source.stored, self.target, self.budget, self._is_measured)
        verifier = verifier_for(
            source.stored,
            self.target,
            self.providers,
            source.original,
            self.task or source.task,
            labels_required=_has_labels(evaluation or data),
        )
        verified_on = source.evaluation or source.data
        is_read_late = source.evaluation is not None or verifier.labels_required
        if self._is_measured and is_read_late and verified_on and can_be_read_again(verified_on):
            verifier.check_labels(
                next(batches(verified_on, source.stored.specs))
            )  # bad input is refused before the work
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
    ) -> tuple[Candidate, Comparison]:
        """The tuning samples steer. Those that are reported on join in only if they disagree, which is then said."""
        index = search.lowest_passing(split.tuning) if split.tuning or self.budget.metric else 0
        while True:
            candidate = search.final_candidate(index)
            comparison = self._measure(candidate, verifier, evidence, self.budget.needs_samples)
            if search.is_last(index) or not search.wants_more_bits(index, comparison.accuracy):
                return candidate, self._with_outcome(comparison, search, index)
            index = search.lowest_passing(evidence.listed(), least=index + 1)

    def _with_outcome(self, comparison: Comparison, search: Search, index: int) -> Comparison:
        """A budget that is neither met nor broken lowers the verdict."""
        budget = self.budget
        accuracy = comparison.accuracy
        demands = budget.demands(accuracy) if accuracy else []
        is_broken = (
            (budget.max_bytes is not None and comparison.quantized_bytes > budget.max_bytes)
            or not search.meets_own_metric(index)
            or any(demand.is_broken for demand in demands)
        )
        lacks_evidence = budget.needs_samples and any(finding.voids_a_budget for finding in comparison.findings)
        open_demands = [demand for demand in demands if not demand.is_met]
        is_undecided = not is_broken and bool(lacks_evidence or open_demands)
        outcome = BudgetOutcome(str(budget), not (is_broken or is_undecided), is_undecided, budget.bounds_accuracy)
        if budget.metric:
            outcome = replace(outcome, float_score=search.float_score, quantized_score=search.score(index))
        if is_undecided:
            comparison = comparison.with_findings(*(_doubt(each, budget, comparison) for each in open_demands))
        return replace(comparison, budget=outcome)

    @working_on("Measuring the result")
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
    ) -> Result:
        outcome = comparison.budget
        budget_met = outcome.met if outcome else None
        for message in self._warnings(candidate, outcome):
            warn(message)
        for message in comparison.warnings:
            warn(message)
        source = opened.source
        inputs = [*source.stored.files, *self.protected]
        summaries = [describe_reading(data, opened.model.inputs) for data in (source.data, source.evaluation) if data]
        read = [summary for summary in summaries if summary is not None]
        output = OneFile(candidate.model, voice_config_of(source.stored))
        result = Result(candidate.plan, stats, comparison, budget_met, output, inputs, read)
        if isinstance(candidate.model, Seq2Seq):
            return as_seq2seq_folder(result, candidate.model)
        if source.folder:
            return as_folder(result, source.folder, candidate.model, {GraphRole.MODEL: candidate.model})
        return result

    def _warnings(self, candidate: Candidate, outcome: BudgetOutcome | None) -> Iterator[str]:
        plan = candidate.plan
        if not schemes_in(plan):
            reasons = "".join(f" {layer.name}: {layer.reason}." for layer in plan.layers[:3])
            yield "NOTHING WAS QUANTIZED." + (
                reasons or " No Conv, ConvTranspose, Gemm or MatMul has a float32 weight."
            )
        if self.target.saturates and plan.recipe.get("reduce_range") is False:
            yield "With full-range int8 weights this model gives wrong results on x86 CPUs without VNNI."
        yield from backend_of(candidate.model).broken_rules(candidate.model, self.target)
        if outcome and not (outcome.met or outcome.undecided):
            yield f"BUDGET NOT MET: no mix of precisions was found that reaches {self.budget}. This is the closest."


def _doubt(demand: Demand, budget: Budget, comparison: Comparison) -> Finding:
    """Why a demand that is not broken is not met either."""
    if demand.loss is None:
        cause = f"the budget of {budget} is not met, since its figure could not be measured"
        return Finding(Verdict.UNMEASURED, cause)
    cause = f"{comparison.samples} samples are too few to show the budget of {budget}: {demand.shown}"
    if not demand.limit:
        return Finding(Verdict.INCONCLUSIVE, cause, "No samples can show a drop of 0. Give a larger --max-drop.")
    needed = samples_needed(demand.loss, demand.limit, comparison.samples)
    return Finding(Verdict.INCONCLUSIVE, cause, samples_needed=needed)


def _has_labels(data: Data | None) -> bool:
    """Whether the user named labels for it."""
    return data is not None and data.labels is not None
