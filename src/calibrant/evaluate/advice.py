"""What to do next with a result, in one or two sentences."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from calibrant.evaluate.metrics import BEST_SQNR, worst_sqnr
from calibrant.evaluate.notices import is_hardly_smaller, is_slower, rounds_activations
from calibrant.evaluate.runtime import Execution
from calibrant.evaluate.verdict import Finding, Verdict

if TYPE_CHECKING:
    from calibrant.evaluate.comparison import Comparison

_GOOD_SQNR = 25  # dB; far enough above the verdict's limit for an interval to clear it
_WORTHWHILE_DB = 6


def next_step(comparison: Comparison, loading: str = "") -> str:
    """`loading` is a sentence that says how the model is loaded."""
    verdict = Verdict(comparison.verdict)
    if verdict is Verdict.CLOSE:
        return _after_close(comparison, loading)
    findings = [finding for finding in comparison.findings if finding.verdict is verdict]
    if remedy := next((finding.remedy for finding in findings if finding.remedy), ""):
        return remedy
    if verdict is Verdict.UNMEASURED:
        return "Measure it on your own task before you ship it."
    if verdict is Verdict.INCONCLUSIVE:
        return _more_samples(comparison, findings)
    if verdict is Verdict.COLLAPSED:
        return f"Do not ship this model. {_more_bits(comparison)}"
    if comparison.budget and comparison.budget.bounds_accuracy and comparison.budget.met:
        return f"It is within your budget, so ship it if that loss is acceptable. {loading}".strip()
    return _more_bits(comparison)


def _after_close(comparison: Comparison, loading: str) -> str:
    if comparison.budget and not comparison.budget.met:
        return "Loosen the budget, or ship this model, which came closest to it."
    if is_hardly_smaller(comparison):
        remedy = "Loosen the budget" if comparison.budget else "Rerun with --max-size"
        return f"{remedy} for a smaller model, or keep the float one."
    if is_slower(comparison) and rounds_activations(comparison):
        return "Time it on the machine that it is for. If it is slower there too, rerun with --activations none."
    if comparison.runtime and comparison.runtime.execution not in (Execution.RUN, Execution.SIMULATOR):
        return f"Try it once on {comparison.target}, where it was not run, and ship it. {loading}".strip()
    return f"Ship it. {loading}".strip()


def _more_samples(comparison: Comparison, findings: list[Finding]) -> str:
    needed = max(finding.samples_needed or 0 for finding in findings)
    more = max(needed - comparison.samples, 10)
    flag = "--data" if comparison.was_given else "--eval-data"
    return f"Give about {more} more samples: {comparison.samples + more} to verify on, with {flag}."


def _more_bits(comparison: Comparison) -> str:
    if comparison.remedy:
        return comparison.remedy
    if comparison.budget and not comparison.budget.met:
        return "Loosen the budget, or keep the float model."
    sqnr = worst_sqnr(comparison.outputs)
    flag = "--max-drop 0.05"
    if limit := _limit_that_the_agreement_misses(comparison):
        flag = f"--max-drop {limit:.2g}"
    elif sqnr and sqnr.value < BEST_SQNR:
        flag = f"--min-sqnr {max(_GOOD_SQNR, math.ceil(sqnr.value) + _WORTHWHILE_DB)}"
    if comparison.was_given:
        return f"Make it again with calibrant quantize {flag}. --report shows where this one's error comes from."
    size = " and a larger --max-size" if comparison.budget and not comparison.budget.bounds_accuracy else ""
    return f"Rerun with {flag}{size}, which keeps the most sensitive layers wider."


def _limit_that_the_agreement_misses(comparison: Comparison) -> float | None:
    """A budget on the task's own figure widens fewer layers than one on every output."""
    scoring = comparison.scoring
    if scoring is None or scoring.metric_drop or scoring.agreement.kept is None:
        return None
    least = scoring.task.noticeable_below
    return 1 - least if scoring.agreement.kept.value < least else None
