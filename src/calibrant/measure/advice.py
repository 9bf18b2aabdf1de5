"""What to do next with a result, in one or two sentences."""

from __future__ import annotations

import math

from calibrant.measure.figures import Figures, details_of, findings_of, verdict_of
from calibrant.measure.metrics import BEST_SQNR, worst_sqnr
from calibrant.measure.notices import is_hardly_smaller, is_slower, rounds_activations
from calibrant.measure.runtime import Execution
from calibrant.measure.verdict import Finding, Verdict

_GOOD_SQNR = 25  # dB; far enough above the verdict's limit for an interval to clear it
_WORTHWHILE_DB = 6


def next_step(figures: Figures, loading: str = "") -> str:
    """`loading` is a sentence that says how the model is loaded."""
    verdict = verdict_of(figures)
    details = details_of(figures)
    if verdict is Verdict.CLOSE:
        return _after_close(figures, loading)
    findings = [finding for finding in findings_of(figures) if finding.verdict is verdict]
    if remedy := next((finding.remedy for finding in findings if finding.remedy), ""):
        return remedy
    if verdict is Verdict.UNMEASURED:
        return "Measure it on your own task before you ship it."
    if verdict is Verdict.INCONCLUSIVE:
        return _more_samples(figures, findings)
    if verdict is Verdict.COLLAPSED:
        return f"Do not ship this model. {_more_bits(figures)}"
    if details.budget and details.budget.bounds_accuracy and details.budget.met:
        return f"It is within your budget, so ship it if that loss is acceptable. {loading}".strip()
    return _more_bits(figures)


def _after_close(figures: Figures, loading: str) -> str:
    details = details_of(figures)
    if details.budget and not details.budget.met:
        return "Loosen the budget, or ship this model, which came closest to it."
    if is_hardly_smaller(figures):
        remedy = "Loosen the budget" if details.budget else "Rerun with --max-size"
        return f"{remedy} for a smaller model, or keep the float one."
    if is_slower(figures) and rounds_activations(figures):
        return "Time it on the machine that it is for. If it is slower there too, rerun with --activations none."
    if details.runtime and details.runtime.execution not in (Execution.RUN, Execution.SIMULATOR):
        return f"Try it once on {figures.target}, where it was not run, and ship it. {loading}".strip()
    return f"Ship it. {loading}".strip()


def _more_samples(figures: Figures, findings: list[Finding]) -> str:
    needed = max(finding.samples_needed or 0 for finding in findings)
    more = max(needed - figures.samples, 10)
    flag = "--data" if details_of(figures).was_given else "--eval-data"
    return f"Give about {more} more samples: {figures.samples + more} to verify on, with {flag}."


def _more_bits(figures: Figures) -> str:
    details = details_of(figures)
    if details.remedy:
        return details.remedy
    if details.budget and not details.budget.met:
        return "Loosen the budget, or keep the float model."
    sqnr = worst_sqnr(figures.outputs)
    flag = "--max-drop 0.05"
    if limit := _limit_that_the_agreement_misses(figures):
        flag = f"--max-drop {limit:.2g}"
    elif sqnr and sqnr.value < BEST_SQNR:
        flag = f"--min-sqnr {max(_GOOD_SQNR, math.ceil(sqnr.value) + _WORTHWHILE_DB)}"
    if details.was_given:
        return f"Make it again with calibrant quantize {flag}. --report shows where this one's error comes from."
    size = " and a larger --max-size" if details.budget and not details.budget.bounds_accuracy else ""
    return f"Rerun with {flag}{size}, which keeps the most sensitive layers wider."


def _limit_that_the_agreement_misses(figures: Figures) -> float | None:
    """A budget on the task's own figure widens fewer layers than one on every output."""
    scoring = details_of(figures).scoring
    if scoring is None or scoring.metric_drop or scoring.agreement.kept is None:
        return None
    least = scoring.task.noticeable_below
    return 1 - least if scoring.agreement.kept.value < least else None
